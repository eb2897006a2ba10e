"""Starting TensorFlow without its notices, which no log level silences."""

import os
import sys
import tempfile


def load_backend_quietly() -> None:
    """Import Keras and find the devices. What they print is shown only if that fails."""
    sys.stderr.flush()
    stderr, loaded = os.dup(2), False
    with tempfile.TemporaryFile() as notices:
        os.dup2(notices.fileno(), 2)
        try:
            import keras

            keras.ops.zeros(())
            loaded = True
        finally:
            sys.stderr.flush()
            os.dup2(stderr, 2)
            os.close(stderr)
            if not loaded:
                notices.seek(0)
                sys.stderr.write(notices.read().decode(errors="replace"))
