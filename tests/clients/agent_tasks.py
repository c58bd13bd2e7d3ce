"""One task with a tool, for the agent library that the argument names. See run_agents.py."""

import sys

TASK = "How many lanterns does the warehouse have? Look it up, then tell me in one sentence."
asked = []


def count_in_stock(item: str) -> str:
    """How many of an item the warehouse has."""
    asked.append(item)
    return f"The warehouse has 731 of {item!r} in stock."


if sys.argv[1] == "agents-sdk":
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Clerk", model="default", tools=[function_tool(count_in_stock)])
    answer = Runner.run_sync(agent, TASK).final_output
else:
    from pydantic_ai import Agent

    answer = Agent(f"{sys.argv[1]}:default", tools=[count_in_stock]).run_sync(TASK).output
print(asked, repr(answer))
assert asked
assert "731" in answer
