"""Compiles pretrained MobileNetV2 in one call, and classifies a photograph with the saved `.pte`.

The weights come from huggingface.co, and the photographs ship with scikit-image.
"""

import timm
import torch
from PIL import Image
from skimage import data
from timm.data import ImageNetInfo, create_transform, resolve_data_config
from torchvision.transforms import RandomResizedCrop

import nxp_backend

model = timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True).eval()
preprocess = create_transform(**resolve_data_config(model=model))


def as_input(image):
    # The NPU works on channels-last images, so giving it those saves a transpose.
    return preprocess(image.convert("RGB"))[None].contiguous(memory_format=torch.channels_last)


torch.manual_seed(0)
crop = RandomResizedCrop(256, scale=(0.3, 1.0))
photographs = [data.astronaut(), data.coffee(), data.rocket(), data.grass(), data.coins(), data.camera()]
calibration = [as_input(crop(Image.fromarray(photograph))) for photograph in photographs * 4]

compiled = nxp_backend.compile(model, calibration, target="imxrt700")
compiled.validate(calibration[:2])
compiled.save("mobilenet_v2.pte")
print(compiled.report)

cat = as_input(Image.fromarray(data.chelsea()))
(on_npu,) = nxp_backend.load("mobilenet_v2.pte").run(cat)
for name, logits in [("float model", model(cat).detach()), ("mobilenet_v2.pte", on_npu)]:
    confidence, index = logits.softmax(1).max(1)
    print(f"{name}: {ImageNetInfo().index_to_description(int(index))} ({float(confidence):.0%})")
