"""The threats on images, against SciPy, Pillow and scikit-image."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops
from PIL import Image
from scipy import ndimage, stats
from skimage import color
from skimage import data as photographs

import kerascov as kc
from kerascov._src import backend
from kerascov._src.core.random import Draws, keys
from kerascov._src.problem.transforms.corruptions import SEVERITIES, corrupt
from kerascov.threats import Corruptions, Occlusion, Spatial

LEVEL = 1 / 255


def photograph(height, width):
    return np.asarray(Image.fromarray(photographs.astronaut()).resize((width, height)), "float32") / 255


def every(threat, image, positions=None):
    positions = np.arange(len(threat.variations)) if positions is None else np.array(positions)
    return backend.compile(lambda rows, _: threat.apply(*rows))(
        (np.repeat(image[None], len(positions), 0), np.int32(positions))
    )


def through_pillow(image, change):
    pixels = np.rint(255 * image).astype("uint8").squeeze()
    return np.asarray(change(Image.fromarray(pixels))).reshape(image.shape) / 255


def jpeg(picture, quality):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def in_hsv(image, channel, change):
    hsv = color.rgb2hsv(image.repeat(3 // image.shape[2], axis=2))
    hsv[..., channel] = np.clip(change(hsv[..., channel]), 0, 1)
    return color.hsv2rgb(hsv)[..., : image.shape[2]]


def defocused(image, radius, deviation):
    reach = max(int(radius), 8)
    disk = np.hypot(*np.mgrid[-reach : reach + 1, -reach : reach + 1]) <= radius
    kernel = ndimage.gaussian_filter(disk / disk.sum(), deviation, radius=2 if radius > 8 else 1, mode="mirror")
    return ndimage.correlate(image, kernel[..., None], mode="mirror").clip(0, 1)


def zoomed(image, factor):
    sides = np.array(image.shape[:2])
    cut = np.ceil(sides / factor - 1e-9).astype(int)
    top, left = (sides - cut) // 2
    large = ndimage.zoom(image[top : top + cut[0], left : left + cut[1]], (factor, factor, 1), order=1, mode="nearest")
    top, left = (large.shape[:2] - sides) // 2
    return large[top : top + sides[0], left : left + sides[1]]


def reference(name, x, c, scale):
    size = x.shape[1::-1]
    return {
        "gaussian_blur": lambda: ndimage.gaussian_filter(x, (scale * c, scale * c, 0), mode="nearest"),
        "defocus_blur": lambda: defocused(x, *c),
        "zoom_blur": lambda: np.mean([x, *(zoomed(x, z) for z in np.arange(1, *c).round(2))], axis=0),
        "brightness": lambda: in_hsv(x, 2, lambda value: value + c),
        "saturate": lambda: in_hsv(x, 1, lambda saturation: saturation * c[0] + c[1]),
        "contrast": lambda: (x - x.mean(axis=(0, 1))) * c + x.mean(axis=(0, 1)),
        "darkness": lambda: c * x,
        "pixelate": lambda: through_pillow(
            x, lambda p: p.resize([int(side * c) for side in size], Image.BOX).resize(size, Image.BOX)
        ),
        "jpeg": lambda: through_pillow(x, lambda picture: jpeg(picture, c)),
    }[name]()


DETERMINISTIC = ["gaussian_blur", "defocus_blur", "zoom_blur", "brightness", "contrast", "darkness", "pixelate", "jpeg"]


@pytest.mark.parametrize(
    "shape", [pytest.param((32, 64, 3), marks=pytest.mark.numerical), (28, 28, 1), (112, 96, 3), (224, 224, 1)], ids=str
)
def test_deterministic_corruptions_give_the_pixels_of_other_libraries(shape):
    x, large = photograph(*shape[:2])[..., : shape[2]], min(shape[:2]) > 64
    names = [name for name in DETERMINISTIC if name != "defocus_blur" or min(shape[:2]) in (32, 224)]
    threat = Corruptions(names + ["saturate"] * (shape[2] == 3))
    for (name, severity), made in zip(threat.variations, every(threat, x), strict=True):
        expected = reference(name, x, SEVERITIES[name][large][severity - 1], min(shape[:2]) / (224 if large else 32))
        assert np.abs(made - expected).max() <= (1.01 if name == "pixelate" else 0.1) * LEVEL, (name, severity)


def assert_grows(name, height, width):
    pictures = photographs.astronaut(), photographs.coffee(), photographs.chelsea(), photographs.rocket()
    x = np.stack([np.asarray(Image.fromarray(one).resize((width, height)), "float32") / 255 for one in pictures])
    count = 4 * (1 + 256 // (height * width))  # enough pixels for the rarest noise
    x, severity = np.tile(x, (5 * count // 4, 1, 1, 1)), np.repeat(np.arange(1, 6, dtype="int32"), count)
    made = corrupt(name, *map(ops.convert_to_tensor, (x, severity, np.tile(keys(0, np.arange(count), ""), 5))))
    change = np.abs(ops.convert_to_numpy(made).clip(0, 1) - x).reshape(5, -1).mean(axis=1)
    growth = np.diff(change, prepend=0)
    if name == ("fog" if min(height, width) > 64 else "motion_blur"):  # the source gives 3 and 4 the same strength
        assert change[3] == pytest.approx(change[2], rel=0.05)
        growth = np.delete(growth, 3)
    if name == "jpeg" and min(height, width) < 8:  # the codec rounds a part of one block erratically
        growth = growth + 0.2 * LEVEL
    assert (growth > 0.01 * LEVEL).all(), (name, change / LEVEL)


@pytest.mark.parametrize("sides", [(4, 4), (19, 12), (28, 28), (70, 65)], ids=str)
def test_each_corruption_grows_with_its_severity(sides):
    for name in set(Corruptions.NAMES) - {"saturate"}:  # whose first two severities take colour away
        assert_grows(name, *sides)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(4, 100), st.integers(4, 100))
def test_blurs_grow_at_any_size(height, width):
    for name in ("gaussian_blur", "defocus_blur", "motion_blur", "zoom_blur", "pixelate"):
        assert_grows(name, height, width)


@pytest.mark.numerical
def test_noise_has_its_distribution():
    x = np.broadcast_to(np.float32([0, 0.1, 0.5]), (160, 160, 3))
    threat = Corruptions(["gaussian_noise", "speckle_noise", "impulse_noise", "shot_noise"], (1, 5))
    gaussian, _, speckle, _, _, impulse, *shots = every(threat, x)
    for noise, deviation in ((gaussian, 0.08), (speckle, 0.5 * 0.15)):
        assert stats.kstest(noise[..., 2].ravel(), "norm", (0.5, deviation)).statistic < 0.015
    np.testing.assert_allclose([np.mean(impulse[..., 2] == end) for end in (0, 1)], 0.27 / 2, atol=0.01)
    for shot, photons in zip(shots, (60, 3), strict=True):
        for channel, value in enumerate(x[0, 0]):
            counts, below = np.rint(photons * shot[..., channel]).ravel(), np.arange(photons)
            shares = (counts[:, None] <= below).mean(axis=0)
            np.testing.assert_allclose(shares, stats.poisson.cdf(below, photons * value), atol=0.012)


@pytest.mark.numerical
def test_streaks_fog_and_elastic_have_their_size():
    dot, ramp = np.zeros((32, 32), "float32"), np.indices((32, 32), "float32")[1] / 64
    dot[16, 16] = 1
    threat = Corruptions(["motion_blur", "fog", "elastic"], 5)
    x = np.stack([dot, 0.5 + 0 * dot, *(ramp + i / 256 for i in range(60))])
    streak, fog, *moved = backend.compile(lambda rows, _: threat.apply(*rows))(
        (x, np.minimum(np.arange(62), 2, dtype="int32"))
    )
    taps = np.exp(-0.5 * (np.arange(19) / 2.5) ** 2)
    down, right = np.array(ndimage.center_of_mass(streak)) - 16
    assert streak.sum() == pytest.approx(1) and streak[16, 16] == pytest.approx(1 / taps.sum(), abs=1e-3)
    assert np.hypot(down, right) == pytest.approx(taps @ np.arange(19) / taps.sum(), rel=0.2) and abs(down) <= -right
    np.testing.assert_allclose([fog.min(), fog.max()], [0.5 * 0.25, 0.5], atol=1e-5)
    assert np.abs(np.diff(fog)).mean() < 0.03
    assert np.std(64 * (moved - x[2:])[:, :, 5:-5]) == pytest.approx(0.035 * 32, rel=0.1)


def test_noise_follows_the_image_and_the_seed_alone():
    x = photograph(8, 8)
    alone = every(Corruptions("gaussian_noise", 3), x)[0]
    np.testing.assert_array_equal(every(Corruptions(["darkness", "gaussian_noise"], (2, 3)), x)[3], alone)
    assert (every(Corruptions("gaussian_noise", 3, seed=1), x)[0] != alone).mean() > 0.8
    assert np.abs((every(Corruptions("gaussian_noise", 3), x[::-1])[0] - x[::-1]) - (alone - x)).mean() > 0.03


@pytest.mark.numerical
@pytest.mark.parametrize(("fill", "mode"), [("black", "grid-constant"), ("reflect", "reflect")])
def test_a_movement_is_a_rotation_and_then_a_shift(fill, mode):
    x, threat = photograph(12, 17), Spatial(fill=fill)
    assert len(threat.variations) == 775 and str(threat.variations[1]) == "rotation -30°, right -3, down -1.5"
    positions = [threat.variations.index(point) for point in ((14, 0, 0), (0, 1.5, -3), (-30, 3, -3))]
    turned, shifted, both = every(threat, x, positions)
    np.testing.assert_allclose(turned, ndimage.rotate(x, 14, reshape=False, order=1, mode=mode), atol=1e-4)
    np.testing.assert_allclose(shifted, ndimage.shift(x, (-3, 1.5, 0), order=1, mode=mode), atol=1e-4)
    np.testing.assert_allclose(
        both[:-3, 3:], ndimage.rotate(x, -30, reshape=False, order=1, mode=mode)[3:, :-3], atol=1e-4
    )


@pytest.mark.numerical
def test_a_patch_goes_everywhere():
    x, expected = photograph(16, 24), []
    for top, left in np.ndindex(7, 7):
        expected.append(x.copy())
        expected[-1][2 * top : 2 * top + 4, 3 * left : 3 * left + 6] = x.mean(axis=(0, 1))
    np.testing.assert_allclose(every(Occlusion(), x), expected, atol=1e-6)
    assert (every(Occlusion(0.3, fill=0), x + 0.001) == 0).any(axis=0).all()


def test_the_form_of_the_arrays_changes_nothing():
    x, space = photograph(9, 7), kc.InputSpace((0, 255), (104, 117, 124), (50, 60, 70), "bgr", "channels_first")
    names = ["saturate", "jpeg", "gaussian_blur"]
    made = every(Corruptions(names, 5, space), space.from_images(x[None])[0])
    np.testing.assert_allclose(space.to_images(made), every(Corruptions(names, 5), x), atol=1e-4)


@pytest.mark.parametrize(
    "threat", [Corruptions(["shot_noise", "fog", "jpeg"], 4), Spatial(10, 0), Occlusion(0.5)], ids=repr
)
def test_they_keep_the_contract(threat):
    kc.testing.check_threat(threat, np.moveaxis(photograph(8, 6), 2, 0))


@pytest.mark.numerical
def test_a_function_of_ones_own():
    def faded(images, severity):
        return images / (1 + severity)

    x, threat = photograph(5, 5), Corruptions([faded, "darkness"], (1, 3))
    assert list(map(str, threat.variations)) == ["faded 1", "faded 3", "darkness 1", "darkness 3"]
    np.testing.assert_allclose(every(threat, x), [x / 2, x / 4, 0.8 * x, 0.5 * x], atol=1e-6)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (Corruptions, (30,), "needs images"),
        (Spatial, (3, 8, 8), "channels_first"),
        (Corruptions, (8, 8, 4), "grey or RGB"),
        (lambda: Corruptions("blur"), (), "gaussian_blur"),
        (lambda: Corruptions(severities=[0, 1]), (), "from 1 to 5"),
        (lambda: Corruptions(["saturate", "fog"]), (8, 8), "grey"),
        (lambda: Corruptions([lambda x, s: x, lambda x, s: x]), (), "same name"),
        (lambda: Corruptions(lambda x: x), (8, 8), "severity"),
        (lambda: Corruptions({"raw": lambda x, s: 255 * x}), (8, 8), "'raw' must return"),
        (lambda: Occlusion(2), (), "size"),
        (lambda: Occlusion(fill=(0, 0, 1)), (8, 8), "3 values"),
    ],
)
def test_a_mistake_is_named(make, shape, message):
    with pytest.raises(kc.InputError, match=message):
        make().sample(np.zeros((2, *shape)))


@pytest.mark.numerical
def test_training_gets_new_noise_and_evaluation_the_same():
    threat, x = Corruptions("gaussian_noise", 5), np.full((1, 32, 32, 3), 0.5, "float32")
    fixed = threat.sample(x, seed=0) - x
    np.testing.assert_array_equal(threat.sample(x, seed=1) - x, fixed)
    one, other = (np.asarray(threat.draw_for_training(x, Draws(np.array([key], "int32")))) - x for key in (0, 1))
    assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.1
    assert one.std() == pytest.approx(fixed.std(), rel=0.1)


def test_a_threat_can_do_to_one_size_what_it_does_to_another():
    small, large = (np.repeat([0.2, 0.8], side * side // 2).reshape(1, side, side, 1) for side in (32, 96))
    contrast = kc.threats.Corruptions("contrast", 3)
    assert np.ptp(contrast.as_at(32, 96).sample(large)) == pytest.approx(np.ptp(contrast.sample(small)), abs=1e-5)
    assert np.ptp(kc.threats.Corruptions("contrast", 3, side=32).sample(large)) == pytest.approx(0.4 * 0.6, abs=1e-5)
    assert kc.threats.Spatial(0, 2).as_at(32, 96).shift == 6


def test_threats_say_what_they_are_in_words():
    assert str(kc.Threat(8 / 255)) == "changes of up to 8/255 in each value"
    assert str(kc.threats.Spatial(0, 2)) == "shifts of up to 2 px"
    assert str(kc.threats.Corruptions("gaussian_blur", (1, 3))) == "image corruptions (gaussian blur) at severity 1, 3"
