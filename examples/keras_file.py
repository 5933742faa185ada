"""An int8 `.tflite` from Keras, made smaller for the MCX N94x and turned into board files. It needs no data.

The model tells a ring from a disc in a 96x96 grey picture. `testkit/keras_models.py` trains and converts it.
"""

from pathlib import Path

import numpy as np

import nxp_backend

original = Path(__file__).with_name("keras_rings.tflite")
smaller = nxp_backend.compile_tflite(original, target="mcxn94x", optimize="memory")
smaller.save("rings_mcxn94x.tflite")
print(smaller.report)

rows, columns = np.ogrid[:96, :96]
ring = np.abs(np.hypot(rows - 50, columns - 44) - 20) < 2.5
picture = np.where(ring, 215, 40).astype(np.uint8).reshape(1, 96, 96, 1)
(before,), (after,) = nxp_backend.Simulator(original).run(picture), smaller.run(picture)
assert np.array_equal(before, after)
print("The original sees a {}, and the new file a {}.".format(*(["disc", "ring"][y.argmax()] for y in (before, after))))

# With NXP's SDK installed, drop cpu=True to use the NPU.
print(nxp_backend.write_board_files(smaller, "board", runtime="tflite-micro", name="rings", sample=[picture], cpu=True))
