import gzip
import io
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

import kerascov as kc
from kerascov._src.io import datasets
from kerascov._src.io.datasets import Request
from kerascov._src.io.text import text_of

X = np.random.default_rng(0).integers(256, size=(6, 8, 10), dtype="uint8")
Y = np.array([0, 1, 2, 0, 1, 2], "uint8")


def read(path, shape=(8, 10, 1), **options):
    return datasets.read(path, Request(shape, **options))


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize("keys", ["x y", "X_test Y_test", "test_images test_labels", "data target", "arr_0 arr_1"])
def test_npz_under_the_usual_names(keys, tmp_path):
    np.savez(tmp_path / "data.npz", **dict(zip(keys.split(), (X, Y), strict=True)))
    found = read(tmp_path / "data.npz")
    np.testing.assert_equal((found.x, found.y), (X, Y))


def test_npy_and_idx_find_their_labels_and_splits(tmp_path):
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "y.npy", Y)
    for part, rows in (("t10k", slice(None)), ("train", slice(2))):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(X[rows])))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(Y[rows])))
    for path in (tmp_path / "x.npy", tmp_path / "t10k-images-idx3-ubyte.gz", tmp_path):
        np.testing.assert_equal((read(path).x, read(path).y), (X, Y))
    assert len(datasets.read(tmp_path, Request(), ("train",)).y) == 2


def test_pickles_damage_and_bombs_are_refused(tmp_path):
    np.savez(tmp_path / "pickle.npz", x=np.array([{}], object))
    np.savez(tmp_path / "keys.npz", foo=X, bar=Y, baz=Y)
    np.savez(tmp_path / "uneven.npz", x=X, y=Y[:3])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"shape": (10**6, 10**6), "fortran_order": False, "descr": "|u1"})
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    (tmp_path / "short").write_bytes(idx(X)[:-9])
    (tmp_path / "vast.pgm").write_bytes(b"P5 13000 13000 255 ")
    expected = {"pickle.npz": "never loaded", "keys.npz": "'foo'", "uneven.npz": "6 inputs", "bomb.npz": "4,000.0 GB"}
    for name, message in (expected | {"short": "cut short", "vast.pgm": "150 million", "none": "no data"}).items():
        with pytest.raises(kc.InputError, match=message):
            read(tmp_path / name)


def test_class_folders_of_mixed_images_and_stray_files(tmp_path):
    for name in ("train", "car", "car/.ipynb_checkpoints", "__MACOSX"):
        (tmp_path / name).mkdir()
    grey, exif = Image.fromarray(X[0]), Image.Exif()
    exif[0x0112] = 6
    grey.convert("RGBA").save(tmp_path / "car/a.PNG")
    grey.convert("P").save(tmp_path / "car/b.gif")
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "car/c.png", exif=exif)
    Image.fromarray(X[0].astype("uint16") * 257).save(tmp_path / "train/d.png")
    Image.new("RGB", (99, 50), (80, 80, 80)).save(tmp_path / "train/e.JPG", "JPEG")
    for stray in ("car/.DS_Store", "car/._a.PNG", "car/notes.txt", "car/.ipynb_checkpoints/a.png", "train/broken.jpg"):
        (tmp_path / stray).write_text("stray")
    found = read(tmp_path)
    np.testing.assert_array_equal(found.x[:][..., 0], [*[X[0]] * 4, np.full((8, 10), 80)])
    assert (found.y.tolist(), found.classes) == (["car"] * 3 + ["train"] * 2, ["car", "train"])
    assert "broken.jpg" in found.notes[-1]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n0.png,cat\n1.png,dog\n",
        "\ufeffMy labels;\r\n\r\nClass ;Image\r\ndog;C:\\data\\img\\1.PNG\r\ncat;img/0.png\r\n;\r\n",
        "0.png\tcat\n1.png\tdog",
        "id,breed\n0,cat\n1,dog\n",
        ",file,kind\n0,1.png,dog\n1,0.png,cat\n",
    ],
)
def test_a_folder_with_a_labels_csv(text, tmp_path):
    (tmp_path / "img").mkdir()
    for row in range(2):
        Image.fromarray(X[row]).save(tmp_path / f"img/{row}.png")
    (tmp_path / "labels.csv").write_bytes(text.encode())
    found = read(tmp_path)
    np.testing.assert_equal((found.x[:][..., 0], found.y.tolist()), (X[:2], ["cat", "dog"]))
    (tmp_path / "img/1.png").unlink()
    with pytest.raises(kc.InputError, match=r"line \d: the file .* is not under"):
        read(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,label\n1.5,2000,x\n-3,4,é\n",
        "sep=;\nReport\n\na;b;Label;\n1,5;2.000;x;\n\n-3;4;é;\nTotal;2.004;;\n",
        ',target,a,b\n0,x,1.5,"2,000"\n,target,a,b\n1,é,−3, 4\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_in_its_ordinary_forms(text, encoding, tmp_path):
    (tmp_path / "rows.csv").write_text(text, encoding)
    found = read(tmp_path / "rows.csv", (2,))
    assert (found.x.tolist(), found.y.tolist()) == ([[1.5, 2000], [-3, 4]], ["x", "é"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,x\n1,two,y\n", "line 3, column 'b': the value is not a number"),
        ("a;b;label\n1,234;2;x\n1;2;y\n", "line 2.*ambiguous"),
        ("a,b,label\n1,2,x\n1,2,3,y\n1,2,x\n", "line 3: it has 4 cells"),
        ("a,b,kind\n1,2,0\n1,2,1\n", "3 columns.*takes 2.*--label-column"),
        ("a,b,label\n1,2,\n1,2,y\n", "line 2: the label is missing"),
        ("", "empty"),
    ],
)
def test_a_table_that_cannot_be_read_says_where(text, message, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(kc.InputError, match=message):
        read(tmp_path / "rows.csv", (2,))


def test_columns_are_chosen_by_name(tmp_path):
    (tmp_path / "rows.csv").write_text("note,B,label,a\nhi,2,x,1\nho,4,y,3\n")
    assert read(tmp_path / "rows.csv", (2,), columns=["a", "b"]).x.tolist() == [[1, 2], [3, 4]]


def test_a_class_named_average_is_no_footer(tmp_path):
    (tmp_path / "data.csv").write_text("class,a,b\npoor,1,2\npoor,2,3\naverage,3,4\naverage,4,5\nTotal,10,14\n")
    found = read(tmp_path / "data.csv", (2,))
    assert (list(found.y), found.notes[0]) == (["poor"] * 2 + ["average"] * 2, "Took line 6 for a total or a note.")


def npy_header(*shape, dtype="|u1"):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"shape": shape, "fortran_order": False, "descr": dtype})
    return header.getvalue()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.npy": npy_header(33 * 10**6, 64)}, "over the limit"),
        ({"x.gz": gzip.compress(struct.pack(">HBB2I", 0, 8, 2, 33 * 10**6, 64))}, "over the limit"),
        ({"x.npy": npy_header(10**9, dtype="<U1")}, "no rows of numbers"),
        ({"x.npy": npy_header(6, 80), "y.npy": npy_header(10**9)}, "6 inputs"),
        ({"x.npy": npy_header(6, 80), "y.npy": npy_header(6, 10**9)}, "over the limit"),
    ],
)
def test_headers_alone_decide_a_refusal(files, message, tmp_path):
    """The files end with their headers, so reading on would call them cut short."""
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
            archive.writestr(name, content)
    for name in [min(files), *["data.npz"] * ("x.npy" in files)]:
        with pytest.raises(kc.InputError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("end", ["\n", ""])
def test_an_accent_at_the_end_of_a_large_file(encoding, end, tmp_path):
    (tmp_path / "rows.csv").write_bytes(("a,label\n" + f"1,{'tea' * 30}\n" * 30_000 + f"2,café{end}").encode(encoding))
    assert read(tmp_path / "rows.csv", (1,)).y[-1] == "café"


@pytest.mark.parametrize(
    ("raw", "word"),
    [
        ("текст,label\nкот,0\nпёс,1\n".encode("utf-16-le"), "кот"),
        ("text,label\ncat,0\ndog,1\n".encode("utf-16") + b"\x1a", "cat"),
        ("text,label\n“it’s” 5€,0\n".encode("cp1252") + b"a\x9d,1\n", "“it’s” 5€"),
    ],
)
def test_a_file_that_strict_decoding_would_misread(raw, word, tmp_path):
    (tmp_path / "rows.csv").write_bytes(raw)
    assert text_of(tmp_path / "rows.csv").splitlines()[1] == f"{word},0"
