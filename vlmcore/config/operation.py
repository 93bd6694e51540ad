"""When a run starts by itself, and where it reports. None of these settings changes a result."""

import re
from datetime import datetime
from typing import Annotated, Literal
from zoneinfo import available_timezones

from cronsim import CronSim, CronSimError
from pydantic import BeforeValidator, Field, field_validator

from vlmcore.config.fields import Section, as_list

SWEEP_TAG = "vlmflow.sweep"


class Tracking(Section):
    """Where a run's metrics go."""

    experiment: str | None = Field(None, min_length=1, max_length=500)
    """The MLflow experiment. By default, the recipe's name."""
    tags: dict[str, str] = Field(default_factory=dict)
    """Tags for the MLflow run."""
    also: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = Field(
        default_factory=list
    )
    """Where else the curves go. Each is an extra of that name. MLflow stays the record."""

    @field_validator("tags")
    @classmethod
    def _check_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        for name, value in tags.items():
            if not re.fullmatch(r"\w[\w.\- ]*(/\w[\w.\- ]*)*", name) or len(name) > 250:
                raise ValueError(
                    f"MLflow takes letters, digits, spaces and _-./ only, not {name!r}"
                )
            if len(value) > 5000:
                raise ValueError(f"the value of {name!r} is over 5,000 characters")
        return tags


class CronSchedule(Section):
    """When the config runs by itself."""

    cron: str
    """When to run: minute, hour, day, month and weekday, as in `0 2 * * *`."""
    timezone: str = "UTC"
    """The time zone of `cron`, such as `Europe/Rome`."""

    @field_validator("cron")
    @classmethod
    def _check_cron(cls, cron: str) -> str:
        if len(fields := cron.split()) != 5:
            raise ValueError("give minute, hour, day, month and weekday, as in '0 2 * * *'")
        try:
            CronSim(cron, datetime.now())
        except CronSimError as error:
            raise ValueError(str(error).lower()) from None
        return " ".join(fields)

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        zones = {zone.lower(): zone for zone in available_timezones()}
        if name.strip().lower() not in zones:
            raise ValueError("use a name of the tz database, such as UTC or Europe/Rome")
        return zones[name.strip().lower()]
