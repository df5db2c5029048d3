"""A data module for Lightning."""

from typing import Any

from lightning.pytorch import LightningDataModule

from tokenmill.reader.loader import TokenLoader


class TokenDataModule(LightningDataModule):
    """Lightning saves and restores the training loader's state with each checkpoint."""

    def __init__(self, train: TokenLoader, validation: TokenLoader | None = None) -> None:
        super().__init__()
        self._train, self._validation = train, validation

    def train_dataloader(self) -> Any:
        return self._train

    def val_dataloader(self) -> Any:
        return [] if self._validation is None else self._validation
