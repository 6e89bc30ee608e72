"""Names for what JSON holds. A reader checks the types of what it takes from them."""

from typing import Any

Json = Any  # What `json.loads` gives, or a row of a table.
JsonObject = dict[str, Json]
