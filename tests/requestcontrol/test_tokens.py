import base64
import struct

import pytest

from epp.api import TOKENS, ConfigError, Media
from tests.support.internals import MAX_MEDIA_TOKENS
from tests.support.plugins import make, request, written

IMAGE = Media("image", "https://images.example/" + "a" * 200 + "1")
VIDEO = Media("video", "clip")


def tokens(*prompts, headers=None, **estimate):
    producer = make("token-producer", estimate=estimate)
    asked = request(prompts=list(prompts), headers=headers or {})
    producer.produce(asked, [])
    return written(producer, TOKENS, asked)


def test_four_bytes_are_a_token():
    found = tokens(["abc", "dé"], ["\ud800"])
    assert (found.prompts, found.exact) == ([b"abcd\xc3\xa9\0\0", b"\xed\xa0\x80\0"], False)
    assert tokens().count == 0


def test_token_ids_are_kept_and_aligned():
    assert tokens([[1, 2]]).exact
    found = tokens(["a", [1, -1, 2**70 + 2]])
    assert struct.unpack("<4I", found.prompts[0]) == (ord("a"), 1, 2**32 - 1, 2)


def test_images_that_differ_only_at_the_end_differ_from_their_first_token():
    other = Media("image", IMAGE.source[:-1] + "2")
    one, again, two = tokens(["look", IMAGE], ["look", IMAGE], ["look", other]).prompts
    assert one == again and len(one) == 4 + 4 * 225
    assert one[4:8] != two[4:8]


@pytest.mark.parametrize(
    "head",
    [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 320, 64),
        b"GIF89a" + struct.pack("<HH", 320, 64),
        b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08" + struct.pack(">HH", 64, 320),
        b"RIFF0000WEBPVP8 " + bytes(10) + struct.pack("<HH", 320, 64),
        b"RIFF0000WEBPVP8L" + bytes(5) + struct.pack("<I", 319 | 63 << 14),
        b"RIFF0000WEBPVP8X" + bytes(8) + b"\x3f\1\0\x3f\0\0",
    ],
)
def test_an_inline_image_counts_by_its_size(head):
    data = base64.b64encode(head + bytes(100)).decode()
    assert tokens([Media("image", data)]).count == 20
    assert tokens([Media("image", f"data:image/x;base64,{data}")]).count == 20
    assert tokens([Media("image", data[:7])]).count == 225


def test_image_and_audio_sizes():
    assert tokens([IMAGE], image={"mode": "static", "static": {"staticToken": 280}}).count == 280
    image = {"defaultResolution": {"width": 100, "height": 50}, "dynamic": {"factor": 10}}
    assert tokens([IMAGE], image=image).count == 500
    assert tokens([Media("audio", "a" * 400)]).count == 100


@pytest.mark.parametrize(
    ("video", "headers", "expected"),
    [
        ({}, {}, 2250),
        ({}, {"duration-seconds": "2", "resolution": "64x32"}, 4),
        ({}, {"duration-seconds": "nan", "resolution": "0x9", "fps": "x"}, 2250),
        ({"maxVideoTokens": 99}, {"duration-seconds": "inf"}, 99),
        ({"frames": {"sampled": {"sampleFPS": 2, "temporalPatchSize": 4}}}, {}, 5 * 225),
        ({"frames": {"minFrames": 12}}, {}, 12 * 225),
        ({"frames": {"mode": "strided", "strided": {"frameStride": 4}}}, {"fps": "8"}, 20 * 225),
        (
            {
                "frames": {"mode": "strided", "maxFrames": 8},
                "tokensPerFrame": {"mode": "static", "static": {"numTokensPerFrame": 3}},
            },
            {},
            24,
        ),
    ],
)
def test_video_sizes(video, headers, expected):
    headers = {f"x-llm-d-video-{name}": value for name, value in headers.items()}
    assert tokens([VIDEO], headers=headers, video=video).count == expected


def test_media_cannot_expand_without_limit():
    found = tokens([VIDEO] * 100, headers={"x-llm-d-video-duration-seconds": "1e300"})
    assert MAX_MEDIA_TOKENS <= found.count <= MAX_MEDIA_TOKENS + 100


def test_audio_by_its_length():
    linked, inline = Media("audio", "https://sounds.example/a"), Media("audio", "a" * 64_000)
    assert tokens([linked], audio={}).count == 250
    assert tokens([inline], audio={"dynamic": {"fixedOverheadTokens": 2}}).count == 77
    assert tokens([linked], audio={"mode": "static", "static": {"staticToken": 9}}).count == 9
    stated = {"x-llm-d-audio-duration-seconds": "1e20"}
    assert tokens([inline], headers=stated, audio={"maxAudioTokens": 40}).count == 40
    header = b"RIFF\0\0\0\0WAVEfmt " + struct.pack("<IHHII", 16, 1, 1, 8000, 8000)
    wav = "data:audio/wav;base64," + base64.b64encode(header + bytes(16_000)).decode()
    assert tokens([Media("audio", wav)], audio={}).count == 50


def test_audio_in_the_go_pickers_spelling():
    clip = Media("audio", "a" * 64_000)  # 48,000 bytes
    audio = {"tokensPerSecond": 10, "defaultBytesPerSecond": 8000, "overheadTokens": 3}
    assert tokens([clip], audio=audio).count == 63
    assert tokens([clip], audio={**audio, "maxAudioTokens": 40}).count == 43
    stated = {"x-llm-d-audio-bytes-per-second": "24000"}
    assert tokens([clip], headers=stated, audio=audio).count == 23
    with pytest.raises(ConfigError, match="keep one kind"):
        tokens([clip], audio={**audio, "dynamic": {"tokensPerSecond": 5}})
