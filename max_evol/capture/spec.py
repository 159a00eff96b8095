"""Reads SOURCE and `--input` texts. It imports no PyTorch, so mistakes are refused at once."""

import ast
import codecs
import contextlib
import difflib
import io
import re
import tokenize
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from max_evol import wire
from max_evol.capture import notebook, recordings
from max_evol.capture.records import Source
from max_evol.failure import Failure, FailureError, Kind

MAX_SOURCE_BYTES = 2 << 20

_SPELLINGS = {
    "bfloat16": "bf16",
    "float16": "f16 fp16 half",
    "float32": "f32 fp32 float",
    "float64": "f64 fp64 double",
    "float8_e4m3fn": "f8e4m3 fp8 fp8e4nv float8e4nv e4m3",
    "float8_e5m2": "f8e5m2 fp8e5 float8e5 e5m2",
    "int8": "i8",
    "int16": "i16 short",
    "int32": "i32 int",
    "int64": "i64 long",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "bool": "i1",
}
_DTYPES = {word: name for name, words in _SPELLINGS.items() for word in (name, *words.split())}
_TENSOR = re.compile(r"([A-Za-z_][\w.]*)\s*\[([^\]]*)\]\s*(?:=(.*))?", re.DOTALL)
_NAMED = re.compile(r"\s*([^\W\d]\w*)\s*=(.*)", re.DOTALL)
_WORDS = {"none": None, "true": True, "false": False}
_FORMS = "'bf16[8,4096]', 'i32[8]=0..49', a dtype, or a Python literal such as 1e-5, True or None"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as an `--input` text describes it, such as `i32[8]=0..49`."""

    dtype: str
    shape: tuple[int, ...]
    bounds: tuple[float, float] | None = None  # both ends included


@dataclass(frozen=True)
class DtypeSpec:
    """A dtype as an `--input` text names it, such as `bf16`."""

    name: str


def refusal(
    kind: Kind, message: str, file: str | None = None, line: int | None = None
) -> FailureError:
    """Return the error for a failure of the capture step."""
    return FailureError(in_cell(Failure("capture", kind, message, file, line)))


def in_cell(failure: Failure) -> Failure:
    """Return a failure in a notebook with the cell and the line there. Any other stays as it is."""
    if failure.file and failure.line and notebook.is_notebook(failure.file):
        with contextlib.suppress(OSError, ValueError):
            place = notebook.place(
                notebook.script_of(Path(failure.file).read_bytes()), failure.line
            )
            return replace(failure, message=f"{failure.message} ({place})")
    return failure


def parse_source(
    text: str,
    inputs: Sequence[str] = (),
    bench_inputs: Sequence[str] = (),
    script_args: Sequence[str] = (),
    skip_imports: Sequence[str] = (),
) -> Source:
    """Read `case.py`, `file.py:function` or `package.module:function`."""
    location, function = _split(text)
    recording = None
    if any(each.startswith("@") for each in inputs):
        recording = _recording(inputs, bench_inputs)
    else:
        _check_inputs(inputs)
    for group in bench_groups(inputs, bench_inputs):
        _check_inputs(group)
    if function is None and (inputs or bench_inputs):
        raise refusal("usage", f"--input goes with a function: write {text}:FUNCTION")
    by_position = not any(split_name(each)[0] for each in (*inputs, *bench_inputs))
    if bench_inputs and by_position and (not inputs or len(bench_inputs) % len(inputs)):
        counts = f"got {len(bench_inputs)} for {len(inputs)}"
        raise refusal("usage", f"give one --bench-input for each --input, or name them: {counts}")
    path = Path(location).expanduser()
    if function is None or not _is_module_name(location) or path.is_file():
        read_source(path)
        location = str(path.resolve())
    given = tuple(inputs), tuple(bench_inputs), tuple(script_args), tuple(skip_imports)
    return Source(location, function, *given, recording)


def bench_groups(inputs: Sequence[str], bench_inputs: Sequence[str]) -> list[list[str]]:
    """Split the `--bench-input` texts into sizes.

    A name that comes again starts another, and so does a text past the last positional `--input`.
    """
    groups: list[list[str]] = []
    positional = sum(not split_name(each)[0] for each in inputs) or len(inputs)
    for text in bench_inputs:
        name = split_name(text)[0]
        repeats = sum(split_name(each)[0] == name for group in groups[-1:] for each in group)
        if not groups or repeats >= (1 if name else positional):
            groups.append([])
        groups[-1].append(text)
    return groups


def read_source(path: Path) -> str:
    """Return the text of a Python file that parses, whatever its encoding and line ends."""
    if not path.is_file():
        raise refusal("source", _missing(path), str(path))
    is_notebook = notebook.is_notebook(path)  # most of which is outputs
    if (size := path.stat().st_size) > MAX_SOURCE_BYTES and not is_notebook:
        message = (
            f"the file has {size:,} bytes and the limit is {MAX_SOURCE_BYTES:,}: "
            "move the kernel and its launcher to a file of their own"
        )
        raise refusal("limit", message, str(path))
    try:
        raw = path.read_bytes()
        text = _notebook(path, raw) if is_notebook else _decoded(raw)
        ast.parse(text, str(path))
    except SyntaxError as error:
        raise refusal("source", f"syntax error: {error.msg}", str(path), error.lineno) from None
    except UnicodeDecodeError as error:
        message = f"not valid {error.encoding}: save the file as UTF-8, or declare its encoding"
        raise refusal("source", message, str(path), raw[: error.start].count(b"\n") + 1) from None
    except (RecursionError, MemoryError):
        message = "an expression is nested too deeply for Python: split it into statements"
        raise refusal("limit", message, str(path)) from None
    except OSError as error:
        raise refusal("source", f"cannot read the file: {error.strerror}", str(path)) from None
    return text


def split_name(text: str) -> tuple[str | None, str]:
    """Return the name and the rest of an `--input` text such as `z=bf16[8,64]`, if it has one."""
    named = _NAMED.fullmatch(text)
    return (named[1], named[2]) if named else (None, text)


def parse_input(text: str) -> object:
    """Return a `TensorSpec`, a `DtypeSpec`, or the Python value that the text spells."""
    text = text.strip()
    if (dtype := _DTYPES.get(text.lower().removeprefix("torch."))) is not None:
        return DtypeSpec(dtype)
    if match := _TENSOR.fullmatch(text):
        dtype = _dtype(match[1], text)
        return TensorSpec(dtype, _shape(match[2], text), _bounds(match[3], dtype, text))
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.lower().lstrip("+-") in ("inf", "nan"):
        return float(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise refusal("usage", f"cannot read the input {text!r}: write {_FORMS}") from None


def suggestion(word: str, choices: Sequence[str]) -> str:
    """Return "; did you mean ...?" if one of `choices` is close to `word`."""
    close = difflib.get_close_matches(word, choices, n=1, cutoff=0.6)
    return f"; did you mean {close[0]}?" if close else ""


def _decoded(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UnicodeDecodeError("utf-8", raw, 0, 1, "Python does not read UTF-16")
    encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
    return io.TextIOWrapper(io.BytesIO(raw), encoding).read()


def _notebook(path: Path, raw: bytes) -> str:
    try:
        return notebook.script_of(raw)
    except ValueError as error:
        message = f"this notebook cannot be read ({error}): save it again from Jupyter"
        raise refusal("source", message, str(path)) from None


def _recording(inputs: Sequence[str], bench_inputs: Sequence[str]) -> str:
    """Return the text of the recording that `--input @FILE` names."""
    if len(inputs) > 1 or bench_inputs:
        raise refusal("usage", "a recording gives all the inputs: leave the others out")
    path = Path(inputs[0].removeprefix("@")).expanduser()
    try:
        recording = wire.loads(recordings.Recording, path.read_bytes())
    except (OSError, ValueError):
        raise refusal("usage", "this is no calls.json that --from-run wrote", str(path)) from None
    if recording.format_version > recordings.FORMAT_VERSION:
        raise refusal("usage", "a newer max_evol recorded this: record it again", str(path))
    return wire.dumps(recording)


def _check_inputs(texts: Sequence[str]) -> None:
    names = [split_name(text)[0] for text in texts]
    for at, text in enumerate(texts):
        parse_input(split_name(text)[1])
        if names[at] and names[at] in names[:at]:
            raise refusal("usage", f"the argument {names[at]} is given twice")
        if not names[at] and any(names[:at]):
            raise refusal("usage", f"{text!r} follows a named input, so name it too: NAME={text}")


def _split(text: str) -> tuple[str, str | None]:
    location, colon, function = text.rpartition(":")
    if colon and location and _is_module_name(function) and not Path(text).is_file():
        return location.removesuffix(":"), function
    return text, None


def _is_module_name(text: str) -> bool:
    is_file = text.endswith(".py") or notebook.is_notebook(text)
    return not is_file and all(part.isidentifier() for part in text.split("."))


def _missing(path: Path) -> str:
    if path.is_dir():
        return "this is a folder: name a Python file in it"
    nearby = [str(other) for other in path.parent.glob("*.py")]
    close = difflib.get_close_matches(path.name, [Path(other).name for other in nearby], 1, 0.75)
    return "no such file" + (f"; did you mean {path.with_name(close[0])}?" if close else "")


def _dtype(word: str, text: str) -> str:
    bare = word.lower().rpartition(".")[2]
    if bare not in _DTYPES:
        hint = suggestion(bare, list(_DTYPES)) or "; use bf16, f16, f32, i32, i64, bool or the like"
        raise refusal("usage", f"unknown dtype {word!r} in {text!r}{hint}")
    return _DTYPES[bare]


def _shape(sizes: str, text: str) -> tuple[int, ...]:
    parts = re.split(r"[,x\u00d7]", sizes.strip().removesuffix(",")) if sizes.strip() else []
    if not all(re.fullmatch(r"\d+(_\d+)*", part.strip()) for part in parts):
        raise refusal("usage", f"the sizes in {text!r} must be whole numbers, as in bf16[8,4096]")
    return tuple(int(part) for part in parts)


def _bounds(span: str | None, dtype: str, text: str) -> tuple[float, float] | None:
    if span is None:
        return None
    number = float if "float" in dtype else int
    try:
        low, high = (number(end) for end in span.split(".."))
    except ValueError:
        raise refusal("usage", f"write the range in {text!r} as =LOW..HIGH") from None
    if not low <= high:
        raise refusal("usage", f"the range in {text!r} is empty")
    if "int" in dtype:
        bits = int(dtype.rpartition("int")[2])
        least = 0 if dtype.startswith("u") else -(2 ** (bits - 1))
        if low < least or high >= least + 2**bits:
            raise refusal("usage", f"the range in {text!r} does not fit in {dtype}")
    return low, high
