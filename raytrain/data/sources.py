"""From an experiment's `data` section to the class that implements it, and to its samples."""

from typing import Any

from raytrain.config.plan import DataSummary
from raytrain.config.schema.data import (
    ChatData,
    ClassificationData,
    ImageData,
    Loading,
    PairData,
    PreferenceData,
    PromptData,
    SyntheticData,
    TextData,
    TokenData,
    UserData,
)
from raytrain.config.schema.experiment import Experiment
from raytrain.data.kinds.base import DataKind
from raytrain.data.kinds.chat import ChatKind
from raytrain.data.kinds.classification import ClassificationKind
from raytrain.data.kinds.images import ImageKind
from raytrain.data.kinds.pairs import PairKind
from raytrain.data.kinds.preference import PreferenceKind
from raytrain.data.kinds.prompts import PromptKind
from raytrain.data.kinds.synthetic import SyntheticKind
from raytrain.data.kinds.text import TextKind, TokenKind
from raytrain.data.kinds.text_stream import TextStreamKind
from raytrain.data.kinds.user import UserKind
from raytrain.data.samples import SampleSource

_KINDS: dict[type[Loading], type[DataKind[Any]]] = {
    TextData: TextKind,
    ChatData: ChatKind,
    PreferenceData: PreferenceKind,
    PromptData: PromptKind,
    PairData: PairKind,
    ClassificationData: ClassificationKind,
    ImageData: ImageKind,
    TokenData: TokenKind,
    SyntheticData: SyntheticKind,
    UserData: UserKind,
}


def kind_of(experiment: Experiment) -> DataKind[Any]:
    data = experiment.data
    if isinstance(data, TextData) and data.stream:
        return TextStreamKind(experiment, data)
    return _KINDS[type(data)](experiment, data)


def open_source(experiment: Experiment, prepared: DataSummary) -> SampleSource:
    return kind_of(experiment).open(prepared)
