import json
import re

import imageio_ffmpeg
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from verifier_rl.rewards.data.file_names import outcomes_in_names
from verifier_rl.rewards.data.read import read_data
from verifier_rl.rewards.data.read_rollouts import read_rollouts
from verifier_rl.rewards.data.read_solutions import read_solutions
from verifier_rl.rewards.data.solutions import Problem, Solution
from verifier_rl.rewards.data.video import Video, read_video
from verifier_rl.rewards.scoring.evidence import as_content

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
    "numpy.csv": 'problem,responses,correct\n"1, 2; ?","[\'so ""3""\\né\'\n \'007\']",[ True False]\n',
    "columns.json": json.dumps({name: {"0": cell} for name, cell in WIDE.items()}),
    "index.json": json.dumps({"0": WIDE}),
    "split.json": json.dumps({"columns": list(WIDE), "index": [0], "data": [list(WIDE.values())]}),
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
        ("a.csv", "problem,solution,generation,correct\np,gold,r,1", "generation looks like a model's output"),
        ("a.csv", "problem,responses,correct\np,['\\boxed{1}'],[1]", "\\boxed would be read as an escape"),
        ("a.csv", "problem,responses,correct\np,['a' ... 'b'],[1 1]", "responses must be a list"),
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


@pytest.mark.parametrize("empty", [{"response": ""}, {"response": None}, {}])
def test_an_empty_response_is_never_replaced_by_the_gold(tmp_path, empty):
    rows = [{"problem": "p", "solution": "GOLD", "id": n} | given for n, given in enumerate([{"response": "r"}, empty])]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read_solutions(tmp_path / "a.json", labelled=False) == [Problem("p", (Solution("r"), Solution("")), (0, 1))]


FRAMES = np.arange(0, 210, 10, dtype=np.uint8)[:, None, None, None] * np.ones((32, 48, 3), np.uint8)


CODECS = {".webm": "libvpx-vp9"}
HEADER_FIRST = ["-movflags", "+faststart", "-g", "6"]


def write_video(path, frames=FRAMES):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".gif":
        first, *rest = map(PIL.Image.fromarray, frames)
        first.save(path, save_all=True, append_images=rest, duration=40)
    else:
        writer = imageio_ffmpeg.write_frames(
            str(path), (48, 32), codec=CODECS.get(path.suffix), output_params=HEADER_FIRST
        )
        for frame in [None, *frames]:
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


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif"])
def test_any_frames_of_a_video_are_the_right_ones_and_a_cut_one_is_refused(tmp_path, suffix):
    path, noise = tmp_path / f"a{suffix}", np.random.default_rng(0).integers(0, 40, FRAMES.shape, np.uint8)
    write_video(path, FRAMES + noise)
    for indices in ([0, 20], [3, 3, 4, 13], [7], list(range(21))):
        brightness = [frame.mean() for frame in Video(path).frames(indices)]
        np.testing.assert_allclose(brightness, 10 * np.array(indices) + 19.5, atol=4)
    path.write_bytes(path.read_bytes()[: int(0.6 * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"a{suffix} is (cut short|not a readable)"):
        read_video(path, 3)


def test_frames_of_unequal_duration_are_spaced_by_time(tmp_path):
    first, *rest = map(PIL.Image.fromarray, FRAMES)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[440] + [40] * 20)
    assert read_video(tmp_path / "a.gif", 3)[1][:, 0, 0, 0].tolist() == [0, 50, 200]


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    def shown(image):
        return np.asarray(as_content(image, "image", 64)[0].pil())

    assert shown(PIL.Image.fromarray(np.full((2, 2), 128 * 257, np.uint16))).tolist() == [[[128] * 3] * 2] * 2
    assert shown(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8))[0, :, 0].tolist() == [255, 0]
    exif = PIL.Image.Exif()
    exif[274] = 6
    PIL.Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    with PIL.Image.open(tmp_path / "a.jpg") as turned:
        assert shown(turned).shape == (8, 4, 3)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("failure/ep0/front.mp4", False),
        ("ep3_success=0.mp4", False),
        ("ep3-success-no.mp4", False),
        ("ep3_failed=0.mp4", True),
        ("failures/success_yes.mp4", True),
        ("success_0.mp4", True),
        ("success_notes/a.mp4", True),
        ("ep3_success_0.mp4", ValueError),
        ("success_and_failure/a.mp4", ValueError),
    ],
)
def test_what_a_name_says_of_the_outcome(tmp_path, name, outcome):
    [found] = outcomes_in_names([tmp_path / name], tmp_path).values()
    assert found is outcome or type(found) is outcome


@pytest.mark.parametrize("key", ["success", "is_success", "next.success"])
def test_a_flag_for_each_frame_gives_the_outcome_and_the_goal(tmp_path, key):
    np.savez(tmp_path / "a.npz", frames=FRAMES, **{key: np.arange(21) >= 6})
    np.savez(tmp_path / "b.npz", frames=FRAMES, **{key: False})
    assert [(x.success, x.goal_step) for x in read_rollouts(tmp_path, 3, "lift")] == [(True, 6), (False, None)]


@pytest.mark.parametrize("layout", ["ep{}/{}.mp4", "{1}/ep{0}.mp4", "ep{}_{}.mp4"])
def test_videos_of_one_episode_are_its_views(tmp_path, layout):
    for episode in range(2):
        write_video(tmp_path / layout.format(episode, "front"))
        write_video(tmp_path / layout.format(episode, "wrist"), FRAMES[::-1].copy())

    def first_views(*cameras):
        return [x.frames[0, 0, ::48, 0].round(-2).tolist() for x in read_rollouts(tmp_path, 3, "lift", cameras)]

    assert (first_views(), first_views("wrist"), first_views("wrist", "front")) == (
        [[0, 200]] * 2,
        [[200]] * 2,
        [[200, 0]] * 2,
    )
    with pytest.raises(ValueError, match="no video of the camera 'top'"):
        first_views("top")


def test_lerobots_second_layout(tmp_path):
    write_video(tmp_path / "videos/chunk-000/top/episode_000000.mp4")
    pattern = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    (tmp_path / "meta").mkdir()
    features = {"depth": {"dtype": "video", "info": {"is_depth_map": True}}, "top": {"dtype": "video"}}
    info = {"fps": 16, "chunks_size": 1000, "video_path": pattern, "features": features}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    (tmp_path / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "tasks": ["lift"], "length": 21}))
    [rollout] = read_rollouts(tmp_path, 3)
    assert (rollout.task, rollout.success) == ("lift", None)
    np.testing.assert_allclose(rollout.frames, FRAMES[::10], atol=3)
    with pytest.raises(ValueError, match="is a depth map"):
        list(read_rollouts(tmp_path, 3, cameras=["depth"]))
    (tmp_path / "meta/info.json").write_text(json.dumps(info | {"storage_format": "lance"}))
    with pytest.raises(ValueError, match="stored as 'lance'"):
        list(read_rollouts(tmp_path, 3))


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
