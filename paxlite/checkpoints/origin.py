"""Where the frozen base of a run with adapters comes from, as its checkpoints record it."""

import dataclasses

from paxlite.checkpoints.damage import TRY_AGAIN
from paxlite.errors import InputError
from paxlite.storage import hub, paths
from paxlite.storage.json_values import JsonObject


class BaseError(InputError):
    """It is no damage, so no older checkpoint is tried, and none is set aside."""


@dataclasses.dataclass(frozen=True)
class Origin:
    init_from: str  # As the config had it.
    place: str  # What that led to: a name on the Hub, a model's folder, or one checkpoint's.
    revision: str | None = None  # On the Hub.
    step: int | None = None  # Of that checkpoint. None for a published model.
    # The weights that the checkpoint leaves out, by name, with their checksums in float32.
    arrays: dict[str, JsonObject] = dataclasses.field(default_factory=dict)

    @property
    def is_left_out(self) -> bool:
        """If not, the checkpoint is whole, and this only says where its base came from."""
        return bool(self.arrays)

    def now(self, init_from: str | None) -> "Origin":
        """For a run with this `INIT_FROM`.

        If that has changed, or the place has gone, and it leads to a base of the same kind, the
        base has moved there. It may also lead to the run whose adapters were taken over.
        """
        init_from = init_from or self.init_from
        is_new = init_from != self.init_from
        if not is_new and (self.revision or _exists(self.place)):
            return self
        if self.step is None and hub.is_name(init_from):
            # A folder that has gone can look like a name, which the Hub is not to be asked for.
            found = [init_from] if is_new else []
        elif self.step is None:
            found = [init_from] if _exists(init_from, "config.json") else []
        else:
            places = f"{init_from}/checkpoints/{self.step}", init_from
            found = [place for place in places if _exists(place, "paxlite.json")]
        if not found:
            return self
        place = found[0] if hub.is_name(found[0]) else str(paths.resolve(found[0]))
        revision = self.revision if hub.is_name(place) else None
        return dataclasses.replace(self, init_from=init_from, place=place, revision=revision)

    def unused(self, init_from: str | None) -> str | None:
        """`init_from`, if it is a new one that has not led here."""
        return None if init_from == self.init_from else init_from

    def refusal(self, checkpoint: object, fault: str, unused: str | None) -> BaseError:
        """`unused` is a new `INIT_FROM` that led to no base."""
        advice = "Put that base back, or set INIT_FROM to a copy of it"
        advice += f", which {unused!r} is not." if unused else "."
        if self.revision:
            advice += f" `hf download {self.place} --revision {self.revision}` fetches one."
        sentence = fault if fault.endswith((".", "?")) else f"{fault}."
        return BaseError(
            f"{checkpoint} holds only adapters, for the base that was at {self.place}. But "
            f"{sentence} Nothing was changed. {advice}"
        )


def _exists(place: str, file: str = "") -> bool:
    with paths.storage_errors(f"read {place}", TRY_AGAIN):
        return (paths.resolve(place) / file).exists()
