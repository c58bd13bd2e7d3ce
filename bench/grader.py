"""The grader on real traces. It lists those that it marks wrong, to be read."""

import argparse
import json
import time
from pathlib import Path

from reasoning_core import search


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of MiP-Overthinking's responses")
    verdicts = []
    start = time.perf_counter()
    for path in sorted(parser.parse_args().traces.glob("*_normal_*")):
        for index, row in enumerate(json.loads(path.read_text())):
            text = row.get("model_answer") or row["deepseek-reasoner (question)"]
            expected = row["answer"].rpartition("####")[2].strip()
            answer = search.extract_answer(text.rpartition("</think>")[2])
            verdicts.append(search.same_answer(expected, answer))
            if not verdicts[-1]:
                print(f"{path.stem} {index}: {answer} for {expected}")
    print(f"{sum(verdicts)} of {len(verdicts)} right, in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
