"""What the encoders of the vision-language recipes share."""

from dataclasses import dataclass
from typing import Any, ClassVar

from vlmcore.data.images import ImageReader
from vlmcore.models.processing import Processing


@dataclass(frozen=True)
class VisionEncoder:
    takes_images: ClassVar[bool] = True

    processing: Processing
    fingerprint: str
    reader: ImageReader
    max_length: int

    def described(self, recipe: str, version: int, **own: Any) -> dict[str, Any]:
        """All that determines the prepared rows, besides the files."""
        shared = {"processing": self.fingerprint, "max_length": self.max_length}
        return {"recipe": recipe, "version": version, **shared, **own, **vars(self.reader)}
