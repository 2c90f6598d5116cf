"""Voice agents' conversations, in the messages of two clients. Each returns the texts that were heard, with their PCM.

A turn is a list of sentences. The third is interrupted as soon as it is heard.
"""

from tests.server.serving import reading

INTERRUPTED = 2
_READ_ALOUD = "Read the user's message aloud, word for word."


def as_pipecat(client, turns):
    """As `OpenAIRealtimeTTSService` of pipecat-ai 1.19: a response for each sentence, all asked for at once."""
    output = {"format": {"type": "audio/pcm", "rate": 24_000}, "speed": 1.0}
    shared = {"output_modalities": ["audio"], "instructions": _READ_ALOUD}
    own = {**shared, "audio": {"output": {"voice": "marin"}}, "reasoning": {"effort": "minimal"}, "seed": 1}
    heard = []
    with client.realtime("gpt-realtime-2.1-mini") as session:
        audio = {"input": {"turn_detection": None}, "output": output}
        session.send("session.update", session={"type": "realtime", **shared, "audio": audio})
        for number, turn in enumerate(turns):
            for text in turn:
                session.send("response.create", response=reading(text, **own, metadata={"context_id": text}))
            created = [session.until("response.created")["response"] for _ in turn]
            assert [each["metadata"]["context_id"] for each in created] == turn
            if number == INTERRUPTED:
                if not any(event.get("response_id") == created[0]["id"] for event in session.events):
                    session.until("response.output_audio.delta")
                for each in created:
                    session.send("response.cancel", response_id=each["id"])
                assert [session.response(each["id"]) for each in created][-1]["status"] == "cancelled"
                continue
            responses = [session.response(each["id"]) for each in created]
            assert {each["status"] for each in responses} == {"completed"}
            heard += [(text, each["audio"]) for text, each in zip(turn, responses, strict=True)]
    errors = {event["error"]["code"] for event in session.events if event["type"] == "error"}
    assert errors <= {"response_cancel_not_active"}
    return heard


def as_vllm_omni(client, turns):
    """As vLLM-Omni 0.30 has it. No message cancels a turn, so the client interrupts by connecting again."""
    heard = []
    for whole, interrupted in ((turns[:INTERRUPTED], turns[INTERRUPTED]), (turns[INTERRUPTED + 1 :], None)):
        with client.session(speaker="alloy", split_granularity="sentence") as session:
            for turn in whole:
                text = " ".join(turn)
                session.write(*(text[start : start + 4] for start in range(0, len(text), 4)))
                assert " ".join(session.end_turn()) == text
            assert session.events[-1]["utterance_index"] == len(whole) - 1
            heard += [(each.done["sentence_text"], b"".join(each.frames)) for each in session.sentences]
            if interrupted:
                session.write(" ".join(interrupted))
                session.until("audio")  # though the text has not ended
            session.send("session.close")
            assert session.until("closed") == 1000
        assert "error" not in {event["type"] for event in session.events}
    return heard
