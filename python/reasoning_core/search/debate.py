"""Multi-agent debate (arXiv 2305.14325)."""

from dataclasses import KW_ONLY, dataclass

from reasoning_core import CapacityError, Node
from reasoning_core.search import Search, check_counts


@dataclass(frozen=True)
class Debate:
    """Has `agents` answer, read each other's answers, and answer again, for `rounds` in all.

    The debate ends early if the agents agree, or if the context is full. The last round's majority
    wins. In `prompt`, "{answers}" stands for what the other agents said.
    """

    agents: int = 3
    rounds: int = 2
    _: KW_ONLY
    prompt: str = (
        "Others have answered the same problem.\n\n{answers}\n\n"
        "Check their reasoning and yours, and then answer the problem again."
    )

    def __post_init__(self) -> None:
        check_counts(agents=self.agents, rounds=self.rounds)

    def __call__(self, search: Search) -> Node:
        agents = search.sample(self.agents)
        for _ in range(self.rounds - 1):
            present = [agent for agent in agents if not agent.pruned]
            if len(present) < 2 or search.group(present) == [present]:
                break
            try:
                turns = [self._show_others(search, agent, present) for agent in present]
            except CapacityError:
                break
            agents = search.grow(turns)
        return max(search.group(agents), key=len, default=agents)[0]

    def _show_others(self, search: Search, agent: Node, agents: list[Node]) -> Node:
        others = [other.path_answer.strip() for other in agents if other is not agent]
        answers = "\n\n".join(f"Agent {i}: {text}" for i, text in enumerate(others, 1))
        return search.next_turn(agent, self.prompt.replace("{answers}", answers))
