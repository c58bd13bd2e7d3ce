"""`reasoning-core eval` and `train-probe`, and the files of problems that they read."""

import itertools
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest
from checkpoints import save_chain
from test_cli import cli
from test_search import MAZE

import reasoning_core as rc
from reasoning_core import search
from reasoning_core._eval.journal import Outcome
from reasoning_core._eval.layout import Layout
from reasoning_core._eval.plot import draw
from reasoning_core._eval.problems import read_problems
from reasoning_core._eval.summary import summarise
from reasoning_core._train.prompts import read_prompts
from reasoning_core._train.value_head import Example, auroc

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [
    {"question": 'Ann has "2", é;\nand 1?', "answer": "3"},
    {"question": "Half?", "answer": "0.5"},
]
CSV = 'question,answer\n"Ann has ""2"", é;\nand 1?",3\nHalf?,0.5\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(scope="module")
def maze_folder(tmp_path_factory):
    return save_chain(tmp_path_factory.mktemp("maze"), MAZE)


@pytest.fixture
def problems(tmp_path):
    rows = "".join(f"Problem {number},42\n" for number in range(40))
    (tmp_path / "problems.csv").write_text("question,answer\n" + rows)
    return tmp_path / "problems.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.json", "\n" + LINES.replace("}\n", "}\r\n\r\n")),
        ("a.txt", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps({"name": "x", "data": ROWS})),
        ("a.json", json.dumps({"x": ROWS[0], "y": ROWS[1]}, indent=1)),
        ("a.json", json.dumps({key: {"0": ROWS[0][key], "1": ROWS[1][key]} for key in ROWS[0]})),
        ("a.json", json.dumps({"Problem": [row["question"] for row in ROWS], "Target": [3, 0.5]})),
        (
            "a.json",
            json.dumps([ROWS[0] | {"answer": "2 + 1\n#### 3"}, ROWS[1] | {"answer": [0.5]}]),
        ),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("0.5", "5E-01")),
        (
            "a.csv",
            "My problems\n\n"
            + CSV.replace("question,answer", " Question , ANSWER").replace("\n", "\r\n")
            + ",\n",
        ),
        ("a.csv", 'sep=;\nid;question;answer;\n1;"Ann has ""2"", é;\nand 1?";3;\n2;Half?;0,5;\n'),
        ("a.tsv", 'question\tanswer\n"Ann has ""2"", é;\nand 1?"\t3\nHalf?\t0.5'),
    ],
)
def test_problems_are_read_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    found = read_problems(tmp_path / name, Layout())
    assert [{"question": one.messages[0]["content"], "answer": one.answer} for one in found] == ROWS
    assert read_prompts(tmp_path / name) == [one.messages for one in found]


def test_big_endian_utf_16_is_read(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(f"\ufeff{CSV}".encode("utf-16-be"))
    assert read_problems(path, Layout())[0].messages[0]["content"] == ROWS[0]["question"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["One?\nTwo?\n", "Один?\nПять?\n"])
def test_an_encoding_that_would_be_misread_is_named(tmp_path, encoding, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(rc.ArgumentError, match=r"a\.txt: .*byte-order mark.*Save it as UTF-8"):
        read_prompts(path)


@pytest.mark.parametrize(
    ("name", "text", "prompt"),
    [
        ("a.txt", "[Note] {x} is 1.\n", "[Note] {x} is 1."),
        ("a.jsonl", '{"question": "One?", "prompt": " Two? "}', " Two? "),
        ("a.csv", "question,A,B,answer\nWhich?,red,tan,\n", "Which?\n\nA. red\nB. tan"),
        *(
            ("a.jsonl", json.dumps({"question": "So?", "choices": ["x", "y"], **more}), "So?\n\nA.")
            for more in [{}, {"label": -1}]
        ),
    ],
)
def test_prompts_need_no_answers(tmp_path, name, text, prompt):
    (tmp_path / name).write_text(text)
    ((message,),) = read_prompts(tmp_path / name)
    assert message["content"].startswith(prompt)


def test_fields_are_joined_or_named(tmp_path):
    (path := tmp_path / "a.json").write_text(
        '{"Body": "Two.", "Question": "So?", "Answer": 2.0, "n": 1e3}'
    )
    assert read_problems(path, Layout())[0].messages[0]["content"] == "Two. So?"
    (named,) = read_problems(path, Layout(["question"], "n", "Be brief."))
    assert (named.messages[0]["content"], named.answer) == ("So?\nBe brief.", "1000")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", b"", "no problems"),
        ("a.jsonl", LINES.encode() + b"{oops\n", "line 3 is not valid JSON"),
        ("a.json", b"[" * 100_000, "nests too deeply"),
        ("a.json", b'[{"q": "a", "answer": 1}]', "It has: q, answer.*--question-field"),
        ("a.json", b'[{"question": "a", "answer": null}]', "problem 1: the answer must be"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}).encode(), "several lists"),
        ("a.csv", b"question,answer\nOne, two?,3\n", "line 2 has more cells"),
        ("a.csv", b"question,answer\nOne?\n", "line 2: the answer must be"),
        ("a.csv", b"question;answer\nOne?;1.250\n", "thousands or decimals"),
        ("a.json", b'[{"question": "a", "choices": ["x"], "answer": 0}]', "2 to 26 texts"),
        ("a.json", b'[{"question": "a", "choices": ["x", "y"], "answer": "C"}]', "none of its"),
        ("a.json", b'[{"question": "a", "choices": ["1", "0"], "answer": 0}]', "Give letters"),
        ("a.csv", b'question,answer\nA,1\n"One?,2\n"Two?",3\n', "line 3 opens a quote"),
        ("a.csv", b'question,answer\n"One?,2\nTwo?,3\n', "line 2 opens a quote"),
        ("a.csv", b'question,answer\nOne?,"2\nTwo?,3\n', "line 2 opens a quote"),
        ("a.csv", b'question,answer\n"One?,2\nIs it 5",3\n', "line 2 opens a quote"),
        ("a.tsv", b'question\tanswer\n"One?\t2\nSay "two"\t3\n', "line 2 opens a quote"),
        ("a.csv", b"question,answer\nOne?,#DIV/0!\n", "not clear"),
        ("a.csv", b"question,answer\nOne?,(7)\n", "not clear"),
        ("a.csv", b"One?,1\n", "its header lacks"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("a.csv", CSV.encode("utf-16")[:-1], "not UTF-8"),
        ("a.csv", b"question,answer,Answer\nOne?,1,1\nTwo?,2,3\n", "line 3: two columns named"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(rc.ArgumentError, match=cause):
        read_problems(tmp_path / name, Layout())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "question,A,B,C,D,answer\nWhich?,red,blue sky,tan,,B\n"),
        ("a.csv", "Question;Option A;Option B;Option C;Answer\nWhich?;red;blue sky;tan;blue sky\n"),
        ("a.csv", "question,choice0,choice1,choice2,label\nWhich?,red,blue sky,tan,1\n"),
        ("a.csv", "question,(A),(B),(C),answer\nWhich?,red,blue sky,tan,B\n"),
        ("a.csv", "question,choices,answer\nWhich?,['red' 'blue sky' 'tan'],1\n"),
        *(
            ("a.jsonl", json.dumps({"question": "Which?", **more}))
            for more in [
                {"choices": ["red", "blue sky", "tan"], "answer": 1},
                {"options": ["A) red", "B) blue sky", "C) tan"], "answer": "(b)"},
                {"options": {"a": "red", "b": "blue sky", "c": "tan"}, "answer": "b"},
                {
                    "choices": {"label": [*"123"], "text": ["red", "blue sky", "tan"]},
                    "answerKey": 2,
                },
            ]
        ),
    ],
)
def test_the_choices_are_in_the_prompt(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (problem,) = read_problems(tmp_path / name, Layout())
    assert problem.messages[0]["content"].startswith("Which?\n\nA. red\nB. blue sky\nC. tan\n\n")
    assert problem.answer == "B"
    answers = ["B", r"\text{(B)}", "Blue sky", "A", "red", None]
    assert list(map(problem.accepts, answers)) == [True] * 3 + [False] * 3


def test_fields_that_only_look_like_choices_are_left_out(tmp_path):
    (path := tmp_path / "a.csv").write_text("question,a,b,answer\n3+4?,3,4,7\n")
    assert read_problems(path, Layout())[0].messages[0]["content"] == "3+4?"
    assert read_prompts(path)[0][0]["content"] == "3+4?"
    path.write_text("question,options,answer\n1? A) 1 B) 2,A) 1 B) 2,A\n")
    assert read_problems(path, Layout(["question"]))[0].answer == "A"


def test_an_instruction_and_a_system_message_are_in_the_prompt(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "system,instruction,input,output\nBe brief.,Add.,1 and 2,3\n,Name two.,,2\n"
    )
    contents = [[one["content"] for one in row.messages] for row in read_problems(path, Layout())]
    assert contents == [["Be brief.", "Add.\n\n1 and 2"], ["Name two."]]


def test_a_problem_keeps_neither_its_solution_nor_less_than_its_answer(tmp_path):
    chat = [{"role": "user", "content": "So?"}, {"role": "assistant", "content": "It is 3."}]
    matrix = r"\begin{pmatrix} \frac{1}{2} & \frac{3}{4} \\ \frac{5}{6} & \frac{7}{8} \end{pmatrix}"
    (tmp_path / "a.json").write_text(json.dumps([{"messages": chat, "answer": matrix}]))
    (problem,) = read_problems(tmp_path / "a.json", Layout())
    assert (problem.messages, problem.answer) == (chat[:1], matrix)


def test_a_problem_that_is_too_long_stops_no_other(maze_folder, problems, tmp_path):
    problems.write_text(problems.read_text().replace("Problem 3,", "long " * 2000 + ","))
    done = cli("eval", maze_folder, problems, "--out", tmp_path)
    assert re.search(r"warning: 'long .*counts as wrong.*context", done.stderr)
    assert re.search(r"sample +40 ", done.stdout)


def outcomes(path):
    rows = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    return {row["key"]: row | {"seconds": 0} for row in rows}


@pytest.mark.parametrize("costs", [[0], [64, 64], [0, 3, 10**6], [100, 300, 900]])
def test_the_plot_places_costs_by_their_ratios_within_its_frame(costs):
    def summary(cost):
        return summarise("a", [[Outcome("", "", None, True, cost, 0, cost, "", None, [])]])

    circles = ElementTree.fromstring(draw(list(map(summary, costs)))).findall(".//{*}circle")
    places = [float(one.get("cx")) for one in circles[: len(costs)]]
    assert 0 <= places[0] <= places[-1] < 380
    assert len(set(places)) == len(set(costs))
    if costs[0] == 100:
        assert places[1] - places[0] == pytest.approx(places[2] - places[1], abs=0.2)


def test_eval_compares_resumes_and_plots(maze_folder, problems, tmp_path):
    out = tmp_path / "out"
    command = ["eval", maze_folder, problems, "--out", out, "--temperature", 1]
    command += ["--strategy", "sample", "--strategy", "best-of-n:n=32"]
    done = cli(*command)
    assert re.search(r"best-of-n:n=32 +40 +100.0% \(91.2% to 100.0%\)", done.stdout), done.stderr
    whole = outcomes(out / "sample.jsonl")
    right = sum(row["correct"] for row in whole.values())
    assert 5 < right < 30
    assert f"{right / 40:.1%}" in done.stdout
    assert "sample: 0 of 40" in done.stderr
    assert len(ElementTree.parse(out / "plot.svg").findall(".//{*}circle")) == 4

    # As a kill in the middle of a line leaves it.
    lines = (out / "sample.jsonl").read_text().splitlines(keepends=True)
    (out / "sample.jsonl").write_text("".join(lines[:11]) + lines[11][:20])
    assert "sample: 10 of 40" in cli(*command).stderr
    assert (out / "sample.jsonl").read_text().splitlines(keepends=True)[:11] == lines[:11]
    assert outcomes(out / "sample.jsonl") == whole

    refused = cli(*command, "--seed", 1)
    assert "has results for seed 0, and now it is 1" in refused.stderr
    assert outcomes(out / "sample.jsonl") == whole
    for foreign in ("my notes\n", "my notes"):
        (out / "sample.jsonl").write_text(foreign)
        assert "damaged" in cli(*command).stderr
        assert (out / "sample.jsonl").read_text() == foreign


def test_results_of_governors_with_other_defaults_are_shown_but_not_added_to(
    maze_folder, problems, tmp_path
):
    command = ["eval", maze_folder, problems, "--out", tmp_path, "--governor", "answer-probe"]
    cli(*command, "--limit", 2)
    path = tmp_path / "sample.jsonl"
    path.write_text(earlier := re.sub(r', ?"governor_defaults": ?2', "", path.read_text()))
    assert "accuracy" in cli(*command, "--limit", 2).stdout
    assert "other defaults" in cli(*command, "--limit", 3).stderr
    assert path.read_text() == earlier


def test_a_repeated_problem_gets_fresh_samples_and_counts_once(maze_folder, tmp_path):
    (path := tmp_path / "a.csv").write_text("question,answer\n" + "Which?,42\n" * 32)
    command = ["eval", maze_folder, path, "--temperature", 1, "--out"]
    done = cli(*command, tmp_path / "listed")
    rows = outcomes(tmp_path / "listed/sample.jsonl")
    right = sum(row["correct"] for row in rows.values())
    assert (len(rows), 0 < right < 32) == (32, True)
    lowest, highest = re.search(r"sample +1 +\S+ \((\S+)% to (\S+)%", done.stdout).groups()
    assert float(highest) - float(lowest) > 70
    assert re.search(rf"sample +32 +{right / 32:.1%} +100.0% +32 +0 +0", done.stdout)
    cli(*command, tmp_path / "sampled", "--limit", 1, "--samples", 32)
    assert outcomes(tmp_path / "sampled/sample.jsonl") == rows


def test_eval_records_its_grader_and_how_each_path_ended(maze_folder, problems, tmp_path):
    command = ["eval", maze_folder, problems, "--limit", 1, "--max-tokens", 3, "--out", tmp_path]
    done = cli(*command, "--strategy", "best-of-n", "--temperature", 9)
    header, row = map(json.loads, (tmp_path / "best-of-n.jsonl").read_text().splitlines())
    assert "math-verify 0.9" in header["grader"]
    cut = [path["finish_reason"] == "length" for path in row["paths"]]
    assert (cut, any(cut)) == ([path["cut"] for path in row["paths"]], True)
    assert re.search(rf"best-of-n +8 .* 8 +0 +{sum(cut)}", done.stdout)


@pytest.mark.parametrize("version", [1, 2])
def test_results_of_each_format_open_whole(problems, tmp_path, version):
    fixture = FIXTURES / f"eval_{version}.jsonl"
    shutil.copy(fixture, tmp_path / "sample.jsonl")
    done = cli("eval", "no-model-is-needed", problems, "--out", tmp_path, "--limit", 4)
    assert re.search(r"sample +4 +50.0%", done.stdout), done.stderr
    assert (tmp_path / "sample.jsonl").read_text() == fixture.read_text()


def test_results_of_format_1_are_graded_again_and_resumed(maze_folder, problems, tmp_path):
    old = (FIXTURES / "eval_1.jsonl").read_text().replace("no-model-is-needed", str(maze_folder))
    (path := tmp_path / "sample.jsonl").write_text(old.replace('"50"', r'"42^\\circ"'))
    before = outcomes(path)
    done = cli("eval", maze_folder, problems, "--out", tmp_path, "--limit", 6)
    assert "4 results of sample are from a release" in done.stderr
    after = outcomes(path)
    assert (len(after), json.loads(path.read_text().partition("\n")[0])["version"]) == (6, 2)
    for key, row in before.items():
        assert after[key].items() >= (row | {"correct": row["answer"] is not None}).items()


def test_wilson_s_interval():
    rows = [[Outcome("", "", "", index < 20, 100, 0, 0.5, "")] for index in range(100)]
    summary = summarise("", rows)
    assert (summary.lowest, summary.highest) == pytest.approx((0.1334, 0.2888), abs=1e-4)


@pytest.mark.parametrize(
    "strategy",
    ["best-of-n:scorer=judge", "vote", "deepconf", "beam", "rebase", "dvts", "mcts", "debate"],
)
def test_search_offers_every_strategy(maze_folder, strategy):
    done = cli("search", maze_folder, "?", "--strategy", strategy, "--seed", 1)
    assert re.search(r"★.*\nAnswer\n.*<\d+>\n", done.stdout, re.DOTALL), done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--strategy", "bean"], "Did you mean beam"),
        (["--strategy", "beam:widht=2"], "Did you mean width"),
        (["--strategy", "vote:n=many"], "n must be a number"),
        (["--strategy", "vote:8"], "expected key=value"),
        (["--strategy", "beam:scorer=absent.json"], "unknown scorer"),
        (["--governor", "value-head"], "needs its file"),
    ],
)
def test_a_wrong_setting_is_named_before_the_model_loads(arguments, cause):
    assert cause in cli("search", "./absent", "?", *arguments).stderr


def test_a_trained_head_tells_right_paths_from_wrong_ones(maze_folder, problems, tmp_path):
    command = ["train-probe", maze_folder, problems, tmp_path / "head.json", "--temperature", 1]
    done = cli(*command)
    assert "Trained on 30 problems" in done.stdout, done.stderr
    assert re.search(r"first step +1.000", done.stdout)
    assert "exists" in cli(*command).stderr
    head = rc.ValueHead(tmp_path / "head.json")
    with rc.Generator(maze_folder) as gen:
        # By log-probability, a beam of one goes left.
        assert search.solve(gen, "?", search.Beam(1, 8), seed=0).answer != "42"
        assert search.solve(gen, "?", search.Beam(1, 8, scorer=head), seed=0).answer == "42"

    problems.write_text(problems.read_text().replace(",42", ",7"))
    command[3] = tmp_path / "other.json"
    assert "0 of 120 training answers were right" in cli(*command).stderr


def test_a_trained_head_does_not_land_a_thought_that_only_promises_to_end_well(problems, tmp_path):
    # Left alone, this model answers 42, which is usually right. If it is stopped, it answers 7.
    pieces = ["", "<think>", "one\n\n", "two\n\n", "</think>", "42"]
    follows = {piece: {after: 1} for piece, after in itertools.pairwise(pieces)}
    follows |= {"unused": {"\\boxed{": 1}, "\\boxed{": {"7}": 1}}
    folder, path = save_chain(tmp_path / "model", follows), tmp_path / "head.json"
    problems.write_text(re.sub(r"(5),42", r"\1,7", problems.read_text()))
    done = cli("train-probe", folder, problems, path)
    assert "on stopping early" in done.stdout, done.stderr
    head = rc.ValueHead(path, threshold=0.5)
    with rc.Generator(folder) as gen, gen.tree([{"role": "user", "content": "?"}]) as tree:
        (whole,) = tree.root.expand(governors=[head])
        assert head(whole.at(2)) > 0.5
        assert whole.thinking_end == "natural"


def test_auroc_counts_ties_as_half():
    scored = [(1, True), (2, True), (1, False), (0, False)]
    examples = [[Example(numpy.zeros(0), correct, score) for score, correct in scored]]
    assert auroc(examples, lambda example: example.logprob)[0] == 3.5 / 4
