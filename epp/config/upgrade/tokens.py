"""The tokenizer sidecar on a Unix socket, whose work the engines do here."""

from ..draft import Draft
from .config import OldConfig


def upgrade(config: OldConfig) -> None:
    for producer in config.plugins("token-producer"):
        given = producer.section("parameters")
        if old := given.take("udsTokenizerConfig"):
            given.offer("vllm", Draft(old.at), old.at)
            config.warn(
                old.at, "names a sidecar that is not used: vllm gives the tokens; remove it"
            )
