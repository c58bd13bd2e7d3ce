"""Two turns with a tool, through LiteLLM or LangChain with their default settings."""

import json
import sys

QUESTION = {"role": "user", "content": "What is the weather in Oslo? Use the tool."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def weather(city: str) -> str:
    """Gives the weather in a city."""
    return f"It is 17 degrees in {city}."


def litellm(url):
    import litellm

    server = {"model": "hosted_vllm/default", "api_base": url, "api_key": "-"}
    function = {"name": "weather", "description": weather.__doc__, "parameters": CITY}
    tools = [{"type": "function", "function": function}]
    for provider, stream in (("openai", False), ("hosted_vllm", True)):
        server["model"] = f"{provider}/default"
        asked = litellm.completion(messages=[QUESTION], tools=tools, **server).choices[0].message
        (call,) = asked.tool_calls
        content = weather(**json.loads(call.function.arguments))
        result = {"role": "tool", "tool_call_id": call.id, "content": content}
        history = [QUESTION, asked, result]
        reply = litellm.completion(messages=history, tools=tools, stream=stream, **server)
        reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
        assert "17" in reply.choices[0].message.content, reply
    try:
        litellm.completion(messages=[{"role": "user", "content": "1 " * 200_000}], **server)
    except litellm.ContextWindowExceededError:
        return
    sys.exit("LiteLLM did not see that the context was exceeded")


def langchain(url):
    import pydantic
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    class Place(pydantic.BaseModel):
        city: str
        degrees: int

    model = ChatOpenAI(model="default", base_url=url, api_key="-")
    messages = create_agent(model, [weather]).invoke({"messages": [QUESTION]})["messages"]
    assert "17" in messages[-1].text, messages
    assert model.with_structured_output(Place).invoke("It is 17 degrees in Oslo.").degrees == 17
    assert "".join(chunk.text for chunk in model.stream("Say hello."))


if __name__ == "__main__":
    {"litellm": litellm, "langchain": langchain}[sys.argv[1]](sys.argv[2])
