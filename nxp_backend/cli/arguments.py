"""The commands and their options. This module imports nothing slow."""

import argparse
import math
import re
from enum import IntEnum
from pathlib import Path
from typing import Any

# The mean and standard deviation of each, for pixels from 0 to 1.
NORMALIZATIONS = {
    "unit": ((0.0,), (1.0,)),
    "signed": ((0.5,), (0.5,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "raw": ((0.0,), (1 / 255,)),
}
# What goes to `nxp_backend.compile` under the same name, if it is given.
COMPILE_OPTIONS = (
    "target",
    "io",
    "optimize",
    "sram_budget",
    "effort",
    "activations",
    "precision",
    "keep_on_cpu",
    "leave_out",
)
_DATA = ".npy, .npz, image, WAV or CSV files, or folders of them"


class Exit(IntEnum):
    OK = 0
    CHECK_FAILED = 1
    BAD_OPTION = 2
    BAD_FILE = 3
    DOES_NOT_FIT = 4
    TOOL_FAILED = 5
    BUG = 70
    INTERRUPTED = 130
    CLOSED_PIPE = 141


_EPILOG = """\
example:
  nxp-backend compile model.pt2 photos/ --normalize imagenet --report report.html
  nxp-backend validate model.pt2 held-out/ --normalize imagenet --pte model.pte
  nxp-backend evaluate model.pt2 labelled/ --normalize imagenet --pte model.pte
  nxp-backend deploy model.pte -o board/
  nxp-backend compile keras.tflite --optimize memory

exit codes:
  0 success   1 a check failed   2 bad option   3 bad model, data or file
  4 the chip or runtime cannot take the model   5 an outside tool is missing or failed   70 a bug
"""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="nxp-backend",
        description="Put PyTorch models on NXP's embedded NPUs, and check them on the host.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND", title="commands")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.add_argument("--json", action="store_true", help="print the result, or the error, as JSON")
        sub.add_argument("-v", "--verbose", action="store_true", help="show other libraries' logs, and tracebacks")
        return sub

    sub = command("compile", "quantize a model for a chip and save a .pte, or shrink an int8 .tflite")
    # With nargs="*", no option could stand between the model and its data.
    _add_model(sub, "calibration data, which a .tflite does not need", "a .tflite, or ").required = False
    sub.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="(default: NAME.pte or NAME_TARGET.tflite, here)"
    )
    sub.add_argument("--require-npu", action="store_true", help="fail if any operator stays on the CPU")
    sub.add_argument("--no-validate", action="store_true", help="skip the check of each operator against PyTorch")
    _add_min_sqnr(sub)
    _add_report(sub)
    _add_compile_options(sub)
    _add_data_options(sub)

    sub = command("run", "run a .pte or .tflite on the host, with the NPU simulated")
    sub.add_argument("file", type=Path, metavar="FILE", help="a .pte or an int8 .tflite")
    sub.add_argument("data", type=Path, nargs="+", metavar="DATA", help=f"inputs: {_DATA}")
    sub.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the outputs, as .npy or .npz")
    _add_labels(sub)
    sub.add_argument("--top", type=_count, default=3, metavar="K", help="how many classes to show (default: 3)")
    sub.add_argument("--integers", action="store_true", help="do not dequantize int8 outputs")
    _add_method(sub)
    _add_data_options(sub)

    sub = command("validate", "check that a compiled model gives the PyTorch model's answers")
    _add_pair(sub, "data to check on")
    sub.add_argument("--min-agreement", type=_number, metavar="F", help="of top-1, or of integers, from 0 to 1")
    sub.add_argument("--max-steps", type=_number, metavar="N", help="the largest error, in quantization steps")

    sub = command("evaluate", "score the float and the compiled model side by side, on labelled data")
    _add_pair(sub, "labelled data")
    sub.add_argument(
        "--truth",
        metavar="FILE|NAME",
        help="each sample's label: a text or .npy file, or an array or column of the data (default: its folder)",
    )
    _add_labels(sub)
    sub.add_argument("--metric", metavar="FILE.py:FUNCTION", help="of the outputs and the labels (default: top-1)")

    sub = command("inspect", "report on a saved .pte or .tflite")
    sub.add_argument("file", type=Path, metavar="FILE", help="a .pte or any .tflite")
    sub.add_argument("-t", "--target", help="the chip to hold a .tflite against; a .pte knows its own")
    _add_report(sub)

    sub = command("deploy", "make the files for a board from a .pte or .tflite")
    sub.add_argument("file", type=Path, metavar="FILE", help="a .pte or .tflite, as compile saves them")
    sub.add_argument("-t", "--target", help="the chip that a .tflite is for; a .pte knows its own")
    sub.add_argument("-o", "--output", type=Path, default=Path("board"), metavar="FOLDER", help="(default: board)")
    sub.add_argument(
        "--runtime",
        choices=("executorch", "tflite-micro", "litert"),
        help="(default: executorch, or for a .tflite the chip's first other one)",
    )
    sub.add_argument("--cpu", action="store_true", help="tflite-micro: skip the vendor's compiler, so no NPU is used")
    sub.add_argument("--name", default="model", help="starts each file name and C identifier (default: model)")
    sub.add_argument("--sample", type=Path, metavar="DATA", help="tflite-micro: the input of the self-test")
    _add_data_options(sub)
    return top


def _add_model(sub: argparse.ArgumentParser, purpose: str, other: str = "") -> argparse.Action:
    sub.add_argument(
        "model", metavar="MODEL", help=f"{other}a .pt2 file, module:callable or file.py:callable, which run as code"
    )
    data = sub.add_argument("data", type=Path, nargs="+", metavar="DATA", help=f"{purpose}: {_DATA}")
    sub.add_argument(
        "--input-shape", type=_shape, action="append", metavar="1,3,96,96", help="for a callable, once for each input"
    )
    return data


def _add_pair(sub: argparse.ArgumentParser, purpose: str) -> None:
    _add_model(sub, purpose)
    sub.add_argument("--pte", type=Path, metavar="FILE", help="the saved file to check (default: compile the model)")
    sub.add_argument(
        "--calibration",
        type=Path,
        action="append",
        metavar="DATA",
        help="compile with this data instead of DATA; with --pte, the result must be that very file",
    )
    _add_min_sqnr(sub)
    _add_method(sub)
    _add_compile_options(sub)
    _add_data_options(sub)


def _add_labels(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--labels", type=Path, metavar="FILE", help="class names, one a line, in the outputs' order")


def _add_min_sqnr(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "--min-sqnr",
        type=_decibels,
        default=argparse.SUPPRESS,
        metavar="DB",
        help="the fidelity that each output must reach; none allows any (default: as in the Python API)",
    )


def sqnr_goal(options: argparse.Namespace) -> float | None:
    from ..accuracy.fidelity import MIN_SQNR_DB

    return getattr(options, "min_sqnr", MIN_SQNR_DB)


def _add_method(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--method", default="forward", help="of a .pte that has several (default: forward)")


def _add_report(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--report", type=Path, metavar="FILE", help="save the report, as .html, .json or .txt")
    sub.add_argument("--full", action="store_true", help="print every layer and fusion")


def _add_compile_options(sub: argparse.ArgumentParser) -> None:
    add = sub.add_argument_group("compiling").add_argument
    add("-t", "--target", help="the chip, as in docs/targets.md; an unknown name lists them all")
    add("--channels-last", action="store_true", help="take 4-D inputs as NHWC bytes, which saves a transpose")
    add("--io", choices=("float", "int8"), help="the type of inputs and outputs (default: float)")
    add("--optimize", choices=("speed", "memory"), help="(default: speed)")
    add("--sram-budget", type=_bytes, metavar="BYTES", help="such as 300000 or 300K (default: the chip's)")
    add("--effort", choices=("fast", "accurate"), help="of the quantizer (default: accurate)")
    add("--activations", choices=("auto", "int8", "mixed"), help="auto widens what int8 would ruin (default: auto)")
    add(
        "--precision",
        type=_precision,
        action="append",
        metavar="NAME=TYPE",
        help="hold a layer to int8, int16 or float; repeatable",
    )
    add("--leave-out", action="append", metavar="STEP", help="a step of the quantizer to skip; repeatable")
    add("--keep-on-cpu", action="append", metavar="NAME", help="a module's name or class, or aten.NAME; repeatable")


def _add_data_options(sub: argparse.ArgumentParser) -> None:
    group = sub.add_argument_group("reading data")
    add = group.add_argument
    add("--limit", type=_count, metavar="N", help="use at most N samples")
    add("--keys", type=_names, metavar="A,B", help="the arrays of an .npz, in the order of the model's inputs")
    add("--layout", choices=("nchw", "nhwc"), help="of arrays whose shape fits both")
    add("--normalize", choices=NORMALIZATIONS, help="pixels as 0..1 (the default), -1..1, ImageNet's, or 0..255")
    add("--mean", type=_numbers, metavar="R,G,B", help="subtracted from pixels of 0..1")
    add("--std", type=_numbers, metavar="R,G,B", help="what they are then divided by")
    add("--resize", choices=("crop", "stretch", "pad"), default="crop", help="how images are fitted (default: crop)")
    add("--crop-fraction", type=_number, default=1.0, metavar="F", help="what crop keeps; ImageNet's is 0.875")
    add("--background", choices=("white", "black"), help="what lies behind the transparent parts of images")
    add("--bgr", action="store_true", help="the data has red first, and the model takes blue first")
    add(
        "--preprocess",
        choices=("rgb", "bgr", "grey", "pcm"),
        help="the compiled model takes such uint8 frames, or int16 sound, and does the normalizing itself",
    )
    add("--sample-rate", type=_count, metavar="HZ", help="that the model takes; needed for sound files")
    add("--channel", type=_channel, metavar="N|mix", help="of sound that has several, for a model that takes one")
    add("--columns", type=_names, metavar="A,B", help="of a table: names, numbers from 1, or ranges such as 2-7")
    length = group.add_mutually_exclusive_group().add_argument
    length("--clip", action="store_true", help="a recording is one sample: pad it with zeros, or cut it")
    length("--hop", type=_count, metavar="N", help="a recording is a stream of frames that start N apart")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata

        print(f"nxp-backend {next((d.version for d in metadata.distributions(name='nxp-backend')), '(not installed)')}")
        parser.exit()


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _precision(text: str) -> tuple[str, str]:
    name, _, choice = text.rpartition("=")
    if not name or choice not in ("int8", "int16", "float"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, then =int8, =int16 or =float")
    return name, choice


def _channel(text: str) -> int | str:
    return text if text == "mix" else _count(text)


def _number(text: str) -> float:
    try:
        if math.isfinite(float(text)):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def _decibels(text: str) -> float | None:
    return None if text.lower() == "none" else _number(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _numbers(text: str) -> tuple[float, ...]:
    return tuple(map(_number, _names(text.strip("[]()"))))


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_count, _names(text.strip("[](),").replace("x", ","))))


def _bytes(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([km]?)(?:i?b)?", re.sub("[_,]", "", text.lower()))
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 300000, 300K or 1.5M")
    return int(float(found[1]) * 1024 ** ("", "k", "m").index(found[2]))
