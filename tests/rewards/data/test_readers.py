import json
import re

import imageio_ffmpeg
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from verifier_rl.experiments.audit import read_data
from verifier_rl.rewards.data.read_rollouts import read_rollouts
from verifier_rl.rewards.data.read_solutions import read_solutions
from verifier_rl.rewards.data.solutions import Problem, Solution

WANT = [Problem("1, 2; ?", (Solution('so "3"\né', True), Solution("007", False)))]
WIDE = {"problem": "1, 2; ?", "responses": ['so "3"\né', "007"], "correct": [True, False]}
FILES = {
    "wide.jsonl": json.dumps(WIDE),
    "saved.JSONL": "\ufeff\r\n" + json.dumps({key.title(): value for key, value in WIDE.items()}) + "\r\n\r\n",
    "pretty.json": json.dumps([WIDE], indent=2),
    "pairs.jsonl": json.dumps(
        {"prompt": [{"role": "user", "content": "1, 2; ?"}], "chosen": 'so "3"\né', "rejected": "007"}
    ),
    "long.csv": 'problem,response,correct\n"1, 2; ?","so ""3""\né",true\n"1, 2; ?",007,false\n',
    "excel.csv": "\ufeffMy results;;\r\n;;\r\n Question ;Response;Is Correct\r\n"
    '"1, 2; ?";"so ""3""\r\né";YES\r\n;;\r\n"1, 2; ?";007;0\r\n',
    "tabs.tsv": '\tproblem\tresponse\tlabel\n0\t1, 2; ?\t"so ""3""\né"\t1.0\n1\t1, 2; ?\t007\t0.0',
    "pandas.csv": 'problem,responses,correct\n"1, 2; ?","[\'so ""3""\\né\', \'007\']","[True, False]"\n',
}


@pytest.mark.parametrize("name", [*FILES, "wide.parquet"])
def test_every_way_to_save_solutions_reads_the_same(tmp_path, name):
    if name in FILES:
        (tmp_path / name).write_bytes(FILES[name].encode())
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([WIDE]), tmp_path / name)
    assert read_solutions(tmp_path / name, labelled=True) == WANT


@pytest.mark.parametrize(
    "row", [{"steps": ["a", "b"], "label": 1}, {"completions": ["a", "b"], "labels": [True, False]}]
)
def test_step_labels(tmp_path, row):
    (tmp_path / "steps.jsonl").write_text(json.dumps({"problem": "p", **row}))
    assert read_solutions(tmp_path / "steps.jsonl", labelled=True)[0].solutions == (
        Solution("a\n\nb", False, ("a", "b"), 1),
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", "", "holds no rows"),
        ("a.jsonl", '{"problem": "p", "response": "r", "correct": 1}\n{"problem": ', "line 2: not JSON"),
        ("a.jsonl", '\n{"problem": "p", "response": "r"}', "line 2: it needs a value in one of the columns correct"),
        ("a.jsonl", '{"problem": "p", "responses": ["r"], "correct": [1, 0]}', "1 responses have 2 labels"),
        ("a.jsonl", '{"problem": "p", "steps": ["r"], "label": 1}', "label must be -1 or the index"),
        ("a.csv", "problem,response,correct\np,r,0.7", "line 2: '0.7' is neither true nor false"),
        ("a.csv", "problem,response,correct\np,r, s,1", "line 2: 4 cells under 3 columns"),
        ("a.csv", 'problem,response,correct\np,"r,1\nq,s,0', "broken quoting"),
        ("a.csv", "x,y\n1,2", "no header line"),
        ("a.csv", "problem,Response,response\np,r,s", "same name"),
        ("a.csv", "problem,response,correct\n\udce9,r,1", "not UTF-8"),
        ("a.parquet", "text", "cannot be read"),
        ("a.xlsx", "text", "cannot read this type"),
        ("a.npz", "text", "not a readable .npz"),
        ("a.mp4", "text", "not a readable video"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=f"{name}.*{re.escape(message)}"):
        list(read_data(tmp_path / name, 10, labelled=True))


FRAMES = np.arange(0, 210, 10, dtype=np.uint8)[:, None, None, None] * np.ones((32, 48, 3), np.uint8)


def write_video(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gif":
        first, *rest = map(PIL.Image.fromarray, FRAMES)
        first.save(path, save_all=True, append_images=rest, duration=[500] + [40] * 20)
    else:
        writer = imageio_ffmpeg.write_frames(str(path), (48, 32))
        for frame in [None, *FRAMES]:
            writer.send(frame)
        writer.close()


def test_npz_mp4_and_gif_give_the_same_frames_and_names_give_outcomes(tmp_path):
    np.savez(tmp_path / "a_fail.npz", Frames=FRAMES, instruction=b"lift", success=[0, 1])
    for name in ("b_unsuccessful.gif", "c_success=False.mp4", "d.mp4", "successes/e.MP4"):
        write_video(tmp_path / name)
    (tmp_path / "._a.npz").write_text("left by macOS")
    rollouts = list(read_rollouts(tmp_path, 3, "lift"))
    assert [rollout.success for rollout in rollouts] == [True, False, False, None, True]
    np.testing.assert_allclose([rollout.frames for rollout in rollouts], [FRAMES[::10]] * 5, atol=3)
    with pytest.raises(ValueError, match=r"b_unsuccessful.gif holds no instruction.*--task"):
        list(read_rollouts(tmp_path, 3))


def test_lerobots_second_layout(tmp_path):
    write_video(tmp_path / "videos/chunk-000/top/episode_000000.mp4")
    pattern = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (tmp_path / "meta").mkdir()
    info = {"fps": 16, "chunks_size": 1000, "video_path": pattern, "features": {"top": {"dtype": "video"}}}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    (tmp_path / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "tasks": ["lift"], "length": 21}))
    [rollout] = read_rollouts(tmp_path, 3)
    assert (rollout.task, rollout.success) == ("lift", None)
    np.testing.assert_allclose(rollout.frames, FRAMES[::10], atol=3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": FRAMES}, "no array named frames; it has instruction, images"),
        ({"frames": FRAMES / 255}, "must be uint8"),
        ({"frames": FRAMES.transpose(0, 3, 1, 2)}, r"\[time, height, width, 3\]"),
        ({"frames": FRAMES, "success": "no"}, "true or false"),
        ({"frames": FRAMES, "format_version": 2}, "format version 2"),
    ],
)
def test_a_wrong_npz_is_named_with_its_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", instruction="lift", **arrays)
    with pytest.raises(ValueError, match=f"a.npz.*{message}"):
        list(read_rollouts(tmp_path, 3))


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match=f"{tmp_path.name} holds no rollouts"):
        read_data(tmp_path, 10, labelled=True)
