"""Turns a service's command line, which may be vLLM's or SGLang's, into splitserve's own.

It takes in --config and --model, gives each foreign flag its verdict from `foreign_flags`, and
finds all that must change, so that one message can say it.
"""

import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import typer

from splitserve.cli.config_file import GivenFlag, read_config_file
from splitserve.cli.foreign_flags import VERDICTS, Converted, Refused, Renamed, Unneeded
from splitserve.errors import UserError
from splitserve.launch.command_line import variable_name

SERVICES = ("up", "serve", "prefill", "decode", "router", "gateway")

# In vLLM, several values may follow one of these.
_LISTS = ("--served-model-name", "--api-key")
_YAML_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)


class LaunchLineError(UserError):
    def __init__(self, problems: Sequence[str]) -> None:
        listed = "".join(f"\n  {problem}" for problem in problems)
        several = f"{len(problems)} things must change. docs/from-vllm.md has more.{listed}"
        super().__init__(several if len(problems) > 1 else problems[0])


class LaunchLine:
    """`commands` are Typer's, by name. The arguments follow the name of the `service`."""

    def __init__(self, commands: Mapping[str, Any], service: str, arguments: Sequence[str]) -> None:
        # Each says why a flag is not needed.
        self.remarks: list[str] = []
        self._commands = commands
        self._service = service
        self._options = _options_of(commands[service])
        self._problems: list[str] = []
        self._takes_model = "--model" in self._options

        given = self._split(arguments)
        configs = [flag.value for flag in given if flag.name == "--config"]
        config = configs[-1] if configs else os.environ.get(variable_name("--config"))
        from_file = self._translate_all(read_config_file(Path(config))) if config else []
        from_line = self._translate_all([flag for flag in given if flag.name != "--config"])
        overridden = {flag.name for flag in from_line}
        self._flags = [flag for flag in from_file if flag.name not in overridden] + from_line
        models = {flag.value for flag in self._flags if flag.name == "--model"}
        if len(models) > 1:
            self._problems.append(f"Give one model, not {' and '.join(sorted(map(str, models)))}.")
        for flag in self._flags:
            self._check_value(flag)
        if self._problems:
            raise LaunchLineError(list(dict.fromkeys(self._problems)))

    @property
    def arguments(self) -> list[str]:
        arguments = [_as_argument(flag) for flag in self._flags if flag.name != "--model"]
        model = self.value_of("--model")
        return arguments if model is None else [*arguments, "--", model]

    def value_of(self, name: str) -> str | None:
        return {flag.name: flag.value for flag in self._flags}.get(name)

    def _split(self, arguments: Sequence[str]) -> list[GivenFlag]:
        """Pairs flags with their values. A word that stands alone is the value of --model."""
        given: list[GivenFlag] = []
        last_listed = None
        words = deque(arguments)
        while words:
            word = words.popleft()
            if word == "--":
                given += [GivenFlag("--model", rest) for rest in words]
                break
            if word.startswith("-"):
                given.append(self._read_flag(word, words))
            elif given and given[-1].name in _LISTS:
                last_listed = len(given)
                given.append(GivenFlag(given[-1].name, word))
            else:
                given.append(GivenFlag("--model", word))
        has_model = any(flag.name in ("--model", "--model-path") for flag in given)
        if self._takes_model and not has_model and last_listed is not None:
            # In "--api-key KEY MODEL", the last word is no second key.
            given[last_listed] = given[last_listed]._replace(name="--model")
        return given

    def _read_flag(self, word: str, words: deque[str]) -> GivenFlag:
        # vLLM's -O3 has no sign between the flag and its value.
        name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
        name = name.replace("_", "-")
        if equals:
            return GivenFlag(name, value)
        takes_value = self._takes_value(name)
        if takes_value is None:
            # The line will be refused. Its values must not be reported as further models.
            while words and not re.match(r"--?[a-zA-Z]", words[0]):
                words.popleft()
        return GivenFlag(name, words.popleft() if takes_value and words else None)

    def _verdict(self, name: str) -> Unneeded | Refused | Converted | Renamed | None:
        """A flag that other services refuse may be this one's own."""
        verdict = VERDICTS.get(_without_field(name))
        return None if isinstance(verdict, Refused) and name in self._options else verdict

    def _takes_value(self, name: str) -> bool | None:
        """The result is None for a flag that is refused or unknown."""
        match self._verdict(name):
            case Unneeded(takes_value=takes_value):
                return takes_value
            case Converted():
                return True
            case Renamed(to):
                name = to
        for service in (self._service, *SERVICES):
            if option := _options_of(self._commands[service]).get(name):
                return not option.is_flag
        return None

    def _translate_all(self, given: list[GivenFlag]) -> list[GivenFlag]:
        # The last value of a flag counts, so what a conversion assumes must come first.
        ordered = sorted(given, key=lambda flag: not isinstance(VERDICTS.get(flag.name), Converted))
        switched = filter(None, map(self._with_switch_read, ordered))
        translated = [own for flag in switched for own in self._translate(flag)]
        return list(filter(None, map(self._own_flag, translated)))

    def _with_switch_read(self, flag: GivenFlag) -> GivenFlag | None:
        """A file sets a switch to true or false. One that is off may have a flag of its own."""
        is_on = _YAML_SWITCHES.get((flag.value or "").lower()) if flag.place else None
        is_switch = self._takes_value(flag.name) is False
        if is_on is None or not (is_switch or isinstance(self._verdict(flag.name), Refused)):
            return flag
        name = flag.name if is_on else flag.name.replace("--", "--no-", 1)
        return GivenFlag(name, None, flag.place) if is_on or name in VERDICTS else None

    def _translate(self, flag: GivenFlag) -> list[GivenFlag]:
        match self._verdict(flag.name):
            case Unneeded(reason, _, values, advice):
                if values and flag.value not in values:
                    self._refuse(flag, f"{flag.value} is not supported. {reason} {advice}")
                else:
                    self.remarks.append(f"{flag.name} is not needed. {reason}")
            case Refused(advice):
                self._refuse(flag, f"is not supported. {advice}")
            case Converted(_, convert):
                try:
                    own = convert(flag.value or "")
                    return [GivenFlag(name, value, flag.place) for name, value in own.items()]
                except ValueError as advice:
                    self._refuse(flag, f"{flag.value} is not supported. {advice}")
            case Renamed(to, values) if flag.value and flag.value in values:
                value = values[flag.value]
                return [GivenFlag(to, value, flag.place)] if value else []
            case Renamed(to):
                return [flag._replace(name=to)]
            case None:
                return [flag]
        return []

    def _own_flag(self, flag: GivenFlag) -> GivenFlag | None:
        """The flag under its longest name, if this service has it."""
        if flag.name in self._options and flag.name != "--config":
            return flag._replace(name=max(self._options[flag.name].opts, key=len))
        owners = [name for name in SERVICES if flag.name in _options_of(self._commands[name])]
        if not owners or flag.name == "--config":
            similar = get_close_matches(
                flag.name, {*self._options, *VERDICTS} - {flag.name}, 1, 0.8
            )
            hint = f"Did you mean {similar[0]}?" if similar else "See --help."
            self._refuse(flag, f"is unknown. {hint}")
        elif flag.place:
            # The services of a cluster may share one file.
            self.remarks.append(f"{flag.name} is not used here: it is for splitserve {owners[-1]}.")
        else:
            self._refuse(flag, f"is for splitserve {owners[-1]}, and not for {self._service}.")
        return None

    def _check_value(self, flag: GivenFlag) -> None:
        try:
            self._commands[self._service].make_context(self._service, [_as_argument(flag)])
        except typer.TyperException as error:
            self._problems.append(f"{flag.place}{error.format_message().rstrip('.')}. See --help.")

    def _refuse(self, flag: GivenFlag, predicate: str) -> None:
        self._problems.append(f"{flag.place}{flag.name} {predicate}")


def _options_of(command: Any) -> dict[str, Any]:
    options = (each for each in command.params if each.param_type_name == "option")
    return {name: option for option in options for name in option.opts}


def _without_field(name: str) -> str:
    """vLLM sets one field of a JSON value with a flag such as --compilation-config.mode."""
    return name.partition(".")[0]


def _as_argument(flag: GivenFlag) -> str:
    return flag.name if flag.value is None else f"{flag.name}={flag.value}"
