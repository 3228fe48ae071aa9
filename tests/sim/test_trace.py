import gzip
import json

import pytest

from epp.api import ConfigError
from tests.support.internals import TraceRequest, arrival_times, read_trace

LINE = '{"timestamp": %s, "input_length": 1100, "output_length": 3, "hash_ids": [1, 2, 3]}'


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path, assumed = tmp_path / "trace", []
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, assumed.append, **options), "\n".join(assumed)

    return read


def lines(*requests):
    return "".join(f"{json.dumps(request)}\n" for request in requests)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_is_read_as_people_save_it(read, encoding, pack):
    trace, _ = read(pack(f"{LINE % 9}\r\n\r\n{LINE % json.dumps('4')}".encode(encoding)))
    assert trace == [TraceRequest(at, 1100, 3, (1, 2, 3)) for at in (4, 9)]


def test_bad_lines_are_reported_by_number(read):
    good = LINE % 1
    bad = [good[:30], good.replace("1100", "-1"), good.replace("1100", "9000"), "[]"]
    with pytest.raises(ConfigError) as caught:
        read("\n".join([good, *bad, good.replace("{", '{"version": 2, '), good]))
    assert [problem.line for problem in caught.value.problems] == [2, 3, 4, 5, 6]


def test_clumps_of_arrivals_are_spread():
    trace = [TraceRequest(at, 1, 1, ()) for at in (3000, 3000, 3000, 6000, 6000)]
    assert arrival_times(trace) == [0, 1, 2, 3, 4.5]


@pytest.mark.parametrize(
    "text",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:17:03.9799600,1100,3\n2023-11-16 18:17:53.9799600,1100,3\n",
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,GPT-4,1100,3,1103,API log\n55,GPT-4,1100,3,1103,API log\n",
        "Monday's traffic\n\nArrival (ms);Prompt Tokens;Completion Tokens\n"
        "0,5;1.100;3\n;;\n50.000,5;1 100;3,0\n",
        "time\tinput_len\toutput_len\n1700000000\t1100\t3\n1700000050\t1100\t3\n",
        'created_at,isl,osl\n2024-05-10T01:00:00+01:00,"1,100",3\n2024-05-10T00:00:50Z,1100.0,3',
    ],
)
def test_csv_is_read_by_its_headers_usual_names(read, text):
    (first, second), assumed = read(text)
    assert second.timestamp - first.timestamp == pytest.approx(50_000, abs=0.01)
    assert {(r.input_length, r.output_length) for r in (first, second)} == {(1100, 3)}
    assert len({*first.hash_ids, *second.hash_ids}) == 6
    assert "share nothing" in assumed


def test_csv_may_have_block_hashes(read):
    header = "timestamp,input_length,output_length,hash_ids\n"
    trace, _ = read(f'{header}0,1100,3,"[1, 2, 3]"\n900,1100,3,1 2 3')
    assert trace == [TraceRequest(at, 1100, 3, (1, 2, 3)) for at in (0, 900)]


def test_small_blocks_and_seconds_are_recognised_and_named(read):
    prompts = {0.25: range(96), 1.5: [*range(70), *range(100, 126)], 2: [999, *range(1, 96)]}
    text = lines(
        *(
            {"timestamp": at, "input_length": 1536, "output_length": 3, "hash_ids": list(ids)}
            for at, ids in prompts.items()
        )
    )
    (first, second, third), assumed = read(text)
    assert [r.timestamp for r in (first, second, third)] == [250, 1500, 2000]
    assert [a == b for a, b in zip(first.hash_ids, second.hash_ids, strict=True)] == [1, 1, 0]
    assert not {*first.hash_ids} & {*third.hash_ids}
    assert "16 tokens" in assumed
    assert "as seconds" in assumed
    assert read(text, time_unit="ms")[0][-1].timestamp == 2


def test_mooncakes_format_needs_no_assumption(read):
    assert read(f"{LINE % 0}\n{LINE % 300.5}\n")[1] == ""


def test_a_torn_end_is_left_out(read):
    whole = "".join(f"{LINE % (n * 1000)}\n" for n in range(500))
    trace, assumed = read(whole[:-20])
    assert (len(trace), assumed) == (499, "the last line, 500, is incomplete and left out")
    trace, assumed = read(gzip.compress(whole.encode())[:-200])
    assert 100 < len(trace) < 500
    assert "cut short" in assumed
    assert len(read("time,isl,osl\n1,5,5\n2,5,5\n3,5")[0]) == 2


def test_turns_without_hashes_extend_their_session(read):
    text = "session_id,delay_s,isl,osl\na,,1024,1\nb,,1024,1\na,2,2048,1\na,3,1024,1"
    (first, other, second, shorter), _ = read(text)
    assert (second.session_id, second.delay) == ("a", 2000)
    assert second.hash_ids[:2] == first.hash_ids
    assert not {*first.hash_ids} & {*other.hash_ids, *shorter.hash_ids}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("time,isl\n1,2", "needs a column named output_length"),
        ("time,isl,osl\n01/02/2024 10:00,5,5\n1,5,5", ":2: time is '01/02/2024 10:00'"),
        ("time,isl,osl\n1,5,5\n#DIV/0!,5,5\n3,5,5", ":3: time is '#DIV/0!'"),
        (f"{LINE % 1}\n{LINE % 2}\n{LINE % '3,'}", ":3: JSON is malformed"),
        ("time,isl,osl\n1,5,5\n2,1,100,5", "4 cells"),
        (f"[{LINE % 1}, {LINE % 2}]", "JSON list"),
        (b"\x1f\x8b and no more of gzip", "cannot be unpacked"),
        ("", "from 2 to"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(read, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(content)
