"""How many tokens an image, a video or a sound counts for."""

import re
from base64 import b64decode
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from epp.api import Params

from .image_size import image_pixels

_HUGE = 1e9  # keeps the arithmetic finite


class Resolution(Params):
    """A size in pixels."""

    width: PositiveInt = 640
    """In pixels."""
    height: PositiveInt = 360
    """In pixels."""

    @property
    def pixels(self) -> int:
        return self.width * self.height


class Dynamic(Params):
    """Tokens in proportion to pixels."""

    factor: PositiveInt = 1024
    """Pixels to a token."""


class StaticImage(Params):
    """The same tokens for every image."""

    static_token: PositiveInt = 1
    """Tokens to an image."""


class Image(Params):
    """How to estimate an image's tokens."""

    mode: Literal["dynamic", "static"] = "dynamic"
    """Whether an image's tokens follow its size or are a constant."""
    default_resolution: Resolution = Resolution()
    """The size of an image that is given by URL, or whose format is unknown."""
    dynamic: Dynamic = Dynamic()
    """For the dynamic mode."""
    static: StaticImage = StaticImage()
    """For the static mode."""

    def tokens(self, source: str) -> int:
        if self.mode == "static":
            return self.static.static_token
        return (image_pixels(source) or self.default_resolution.pixels) // self.dynamic.factor


class StaticFrame(Params):
    """The same tokens for every frame."""

    num_tokens_per_frame: PositiveInt = 1
    """Tokens to a frame."""


class TokensPerFrame(Params):
    """How to estimate the tokens of a video's frame."""

    mode: Literal["dynamic", "static"] = "dynamic"
    """Whether a frame's tokens follow its size or are a constant."""
    dynamic: Dynamic = Dynamic()
    """For the dynamic mode."""
    static: StaticFrame = StaticFrame()
    """For the static mode."""

    def tokens(self, pixels: int) -> int:
        if self.mode == "static":
            return self.static.num_tokens_per_frame
        return max(1, pixels // self.dynamic.factor)


class Sampled(Params):
    """Frames taken at a fixed rate."""

    sample_fps: PositiveFloat = Field(1, alias="sampleFPS")
    """Frames taken from each second."""
    temporal_patch_size: NonNegativeInt = 1
    """How many frames the model merges into one."""


class Strided(Params):
    """Every nth frame of the source."""

    default_source_fps: PositiveFloat = Field(24, alias="defaultSourceFPS")
    """The frame rate of a video with no x-llm-d-video-fps header."""
    frame_stride: PositiveInt = 1
    """One frame in this many is taken."""


class Frames(Params):
    """How to estimate the number of a video's frames."""

    mode: Literal["sampled", "strided"] = "sampled"
    """Whether frames are taken at a fixed rate, or as a share of the video's own."""
    min_frames: NonNegativeInt = 0
    """The fewest frames taken."""
    max_frames: NonNegativeInt = 0
    """The most frames taken. 0 is no limit."""
    sampled: Sampled = Sampled()
    """For the sampled mode."""
    strided: Strided = Strided()
    """For the strided mode."""

    def count(self, seconds: float, source_fps: float) -> int:
        if self.mode == "sampled":
            rate, merged = self.sampled.sample_fps, self.sampled.temporal_patch_size or 1
        else:
            rate = (source_fps or self.strided.default_source_fps) / self.strided.frame_stride
            merged = 1
        frames = min(max(seconds * rate, self.min_frames), self.max_frames or _HUGE)
        return max(1, int(frames) // merged)


class Video(Params):
    """How to estimate a video's tokens."""

    default_resolution: Resolution = Resolution()
    """The size of a video with no x-llm-d-video-resolution header."""
    default_duration: PositiveFloat = 10
    """The seconds in a video with no x-llm-d-video-duration-seconds header."""
    max_video_tokens: NonNegativeInt = 0
    """The most tokens in a video. 0 is no limit."""
    tokens_per_frame: TokensPerFrame = TokensPerFrame()
    """How many tokens a frame counts for."""
    frames: Frames = Frames()
    """How many frames the model takes."""

    def tokens(self, headers: Mapping[str, str]) -> int:
        seconds = _positive(headers.get("x-llm-d-video-duration-seconds", ""))
        fps = _positive(headers.get("x-llm-d-video-fps", ""))
        resolution = headers.get("x-llm-d-video-resolution", "").strip()
        size = re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", resolution)
        pixels = (int(size[1]) * int(size[2]) if size else 0) or self.default_resolution.pixels
        frames = self.frames.count(seconds or self.default_duration, fps)
        tokens = frames * self.tokens_per_frame.tokens(pixels)
        return min(tokens, self.max_video_tokens or tokens)


class DynamicAudio(Params):
    """Tokens in proportion to duration."""

    tokens_per_second: PositiveFloat = 25
    """Tokens to a second of sound."""
    fixed_overhead_tokens: NonNegativeInt = 0
    """Tokens added to each clip."""
    bytes_per_second: PositiveInt = 16_000
    """The data rate of an inline clip that is not a WAV file."""


class StaticAudio(Params):
    """The same tokens for every clip."""

    static_token: PositiveInt = 1
    """Tokens to a clip."""


class Audio(Params):
    """How to estimate an audio clip's tokens."""

    mode: Literal["dynamic", "static"] = "dynamic"
    """Whether a clip's tokens follow its length or are a constant."""
    default_duration: PositiveFloat = 10
    """The seconds in a clip given by URL, with no x-llm-d-audio-duration-seconds header."""
    max_audio_tokens: NonNegativeInt = 0
    """The most tokens in a clip. 0 is no limit."""
    overhead_tokens: NonNegativeInt = 0
    """Tokens added to each clip, after that limit."""
    tokens_per_second: NonNegativeFloat = 0
    """The Go picker's spelling of dynamic.tokensPerSecond. 0 leaves it to that key."""
    default_bytes_per_second: NonNegativeInt = 0
    """The Go picker's spelling of dynamic.bytesPerSecond. 0 leaves it to that key."""
    dynamic: DynamicAudio = DynamicAudio()
    """For the dynamic mode."""
    static: StaticAudio = StaticAudio()
    """For the static mode."""

    @model_validator(mode="after")
    def _has_one_spelling(self) -> Self:
        flat = self.tokens_per_second or self.default_bytes_per_second
        if flat and (self.mode == "static" or self.dynamic != DynamicAudio()):
            raise ValueError(
                "tokensPerSecond and defaultBytesPerSecond replace mode and dynamic; keep one kind"
            )
        return self

    def tokens(self, source: str, headers: Mapping[str, str]) -> float:
        if self.mode == "static":
            return self.static.static_token + self.overhead_tokens
        stated = _positive(headers.get("x-llm-d-audio-duration-seconds", ""))
        seconds = stated or self._seconds(source, headers)
        rate = self.tokens_per_second or self.dynamic.tokens_per_second
        tokens = seconds * rate + self.dynamic.fixed_overhead_tokens
        return min(tokens, self.max_audio_tokens or tokens) + self.overhead_tokens

    def _seconds(self, source: str, headers: Mapping[str, str]) -> float:
        if "://" in source[:16]:
            return self.default_duration
        start = source.find(",", 0, 256) + 1  # past a data URL's type
        rate = (
            _wav_bytes_per_second(source[start : start + 44])
            or _positive(headers.get("x-llm-d-audio-bytes-per-second", ""))
            or self.default_bytes_per_second
            or self.dynamic.bytes_per_second
        )
        return (len(source) - start) * 3 / 4 / rate


class Estimate(Params):
    """How to estimate the tokens of each kind of media."""

    image: Image = Image()
    """Tokens for an image."""
    video: Video = Video()
    """Tokens for a video: frames times tokens per frame."""
    audio: Audio | None = None
    """Tokens for a sound, by its length. Without this, four characters of its data are a token."""


def _wav_bytes_per_second(encoded: str) -> int:
    try:
        head = b64decode(encoded)
    except ValueError:
        return 0
    return int.from_bytes(head[28:32], "little") if head[8:16] == b"WAVEfmt " else 0


def _positive(header: str) -> float:
    """The header's number, or 0 if it has none that can be used."""
    try:
        value = float(header)
    except ValueError:
        return 0
    return min(value, _HUGE) if value > 0 else 0
