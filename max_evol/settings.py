"""Settings come from flags, then the environment, then max-evol.toml in the working directory."""

import codecs
import difflib
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    NoDecode,
    SettingsConfigDict,
    SettingsError,
)

from max_evol.compiler.targets import AUTO, in_words, target_choices, targets
from max_evol.failure import Failure, FailureError

FILE_NAME = "max-evol.toml"
_PREFIX = "MAX_EVOL_"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}

type Effort = Literal["none", "quick", "full"]
type ChipName = Literal["v5e", "v6e", "v5p", "v4", "tpu7x", "h100", "a100", "l4", "b200"]
type TranslatorChoice = Literal["auto", "compiler", "model"]
type Agent = Literal["planner", "translator", "debugger", "optimizer", "editor", "chat"]

AGENTS: tuple[Agent, ...] = get_args(Agent.__value__)

_CHOICES = {
    "chip": get_args(ChipName.__value__),
    "effort": get_args(Effort.__value__),
    "target": target_choices(),
    "translator": get_args(TranslatorChoice.__value__),
}


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    part = r"(\d+(?:\.\d+)?)\s*([smh]?)\s*"
    text = value.strip().lower()
    if len(text) > 20 or not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("expected a duration such as 90s, 5m or 1h30m")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text))


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _model_names(value: object) -> object:
    """Parse a model and its fallbacks. "none" is no model: the agent goes by its rules."""
    names = re.split(r",\s*(?=[\w-]+:)", value.strip()) if isinstance(value, str) else value
    if names == ["none"]:
        return ()
    for name in names if isinstance(names, list | tuple) else ():
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+:\S.*", name)):
            raise ValueError("expected PROVIDER:NAME, such as openai:gpt-6.2-sol or relay:FOLDER")
    return names


def _key_variable(name: str) -> str:
    # Workers inherit no variable with such a name.
    if not re.fullmatch(r"([A-Z0-9]+_)+(KEY|TOKEN)", name):
        raise ValueError("expected the name of an environment variable that ends in _KEY or _TOKEN")
    return name


def _one_of(names: Iterable[str]) -> AfterValidator:
    known = tuple(names)

    def check(name: str) -> str:
        if name not in known:
            raise ValueError(f"expected {in_words(known)}")
        return name

    return AfterValidator(check)


type KnownTarget = Annotated[str, _one_of(targets())]
type TargetChoice = Annotated[str, _one_of(target_choices())]
type _Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
type _Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]
type _Models = Annotated[tuple[str, ...], BeforeValidator(_model_names)]
type _Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Endpoint(BaseModel):
    """A table under [providers]: for all of a provider's models, or for one PROVIDER:NAME."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    base_url: str | None = None
    key_variable: Annotated[str, AfterValidator(_key_variable)] | None = None
    context: Annotated[int, Field(ge=256)] | None = None  # tokens, of the prompt and the reply
    reply_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: _Amount | None = None
    stream: bool | None = None  # false for a server whose streams are broken
    tools: bool | None = None  # false for a server that ignores native tool calls
    price: tuple[_Amount, _Amount] | None = None  # of a million input, and output, tokens


class Settings(BaseSettings):
    """Every setting, with its type and default. `load_settings` fills it in."""

    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True)

    target: Annotated[TargetChoice, BeforeValidator(_lower)] = AUTO
    effort: Annotated[Effort, BeforeValidator(_lower)] = "quick"
    budget: _Duration | None = None  # seconds of search; the effort sets it otherwise
    seed: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    out: _Folder | None = None
    home: _Folder = Field(default_factory=lambda: platformdirs.user_data_path("max-evol"))
    lanes: Annotated[int, Field(ge=1, le=64)] | None = None  # of a search, or of a check
    narrow: bool = False  # deliver the port for the source's own calls, with no further checks
    keep_data: bool = False  # keep a finished run's inputs and reference outputs
    model: Annotated[_Models, NoDecode] = ()
    models: dict[Agent, _Models] = {}  # for the agents that differ from `model`
    providers: dict[str, Endpoint] = {}
    model_timeout: _Duration | None = None  # of silence; the provider sets it otherwise
    model_retries: Annotated[int, Field(ge=0, le=20)] = 3
    rewrites_at_once: Annotated[int, Field(ge=1, le=16)] = 3  # requests to the optimizer's models
    token_budget: Annotated[int, Field(ge=1)] | None = None
    cost_budget: _Amount | None = None
    record: _Folder | None = None  # a file that receives a copy of every exchange
    tokenizer: str = "o200k_base"  # of tiktoken, or "none" to estimate
    embedder: str = "Xenova/all-MiniLM-L6-v2"  # or "none" to search by keyword alone
    translator: Annotated[TranslatorChoice, BeforeValidator(_lower)] = "auto"
    executor: str = "local"
    source_executor: str | None = None  # the same as `executor`
    chip: Annotated[ChipName, BeforeValidator(_lower)] | None = None

    def models_for(self, agent: Agent) -> tuple[str, ...]:
        """Return an agent's model and its fallbacks, or nothing if it goes by its rules."""
        return self.models.get(agent, self.model)


def load_settings(**flags: object) -> Settings:
    """Merge the flags, the environment and the file, and validate the result.

    Flags that are None were not given. A fault is a `usage` failure that says where it is.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    saved, environment = _read_file(Path(FILE_NAME)), _read_environment()
    origins = (
        {name: f"{name} in {FILE_NAME}" for name in saved}
        | {name: _PREFIX + name.upper() for name in environment}
        | {name: "--" + name.replace("_", "-") for name in given}
    )
    values: dict[str, Any] = saved | environment | given
    if "model" in given or ("model" in environment and "models" not in environment):
        values["models"] = given.get("models", {})  # the stronger source speaks for every agent
    try:
        settings = Settings(**values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        reason = fault["msg"].removeprefix("Value error, ")
        if isinstance(values[name], dict):  # never shown: someone may have put a key in it
            where = ".".join(str(part) for part in fault["loc"][1:] if part != "[key]")
            raise _usage(f"{origins[name]}, at {where}: {reason[0].lower()}{reason[1:]}.") from None
        hint = _suggestion(str(values[name]), _CHOICES.get(name, ()))
        message = f"{origins[name]} cannot be {values[name]!r}: {reason[0].lower()}{reason[1:]}."
        raise _usage(message + hint) from None
    # The file and the environment also serve commands that translate nothing: `port` checks those.
    wants_a_model = "translator" in given and settings.translator == "model"
    if wants_a_model and not settings.models_for("translator"):
        raise _usage("--translator is 'model', so give --model PROVIDER:NAME too.")
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Windows PowerShell saves UTF-16, with a mark, when output is redirected.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        saved = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise _usage(f"{path} cannot be read: {error}") from None
    saved = {name.replace("-", "_"): value for name, value in saved.items()}  # as flags spell them
    for name in saved:
        if name not in Settings.model_fields:
            known = f" The settings are {', '.join(Settings.model_fields)}."
            hint = _suggestion(name.lower(), Settings.model_fields) or known
            raise _usage(f"{path} has no setting {name!r}.{hint}")
    return saved


def _read_environment() -> dict[str, Any]:
    known = [name.upper() for name in Settings.model_fields]
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX)
        # Only a near miss is a fault: people keep variables of their own under a tool's prefix.
        if name != variable and name.upper() not in known:
            for close in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.74):
                raise _usage(f"{variable} is not a setting. Did you mean {_PREFIX}{close}?")
    try:
        return EnvSettingsSource(Settings)()
    except SettingsError:
        raise _usage(f"{_PREFIX}MODELS and {_PREFIX}PROVIDERS must be JSON objects.") from None


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _usage(message: str) -> FailureError:
    return FailureError(Failure("capture", "usage", message))
