"""The grammar of an answer in Harmony, gpt-oss's format."""

from polystage.cluster.core.errors import InvalidRequest
from polystage.cluster.tasks.generate.lark_rules import LarkRules


def harmony_rule(rules: LarkRules, answer: str, call: str, continues: bool, free: bool) -> str:
    """Any reasoning, and then the ``answer`` or one ``call``. ``free`` text may replace or precede that."""

    def aside(channel: str) -> str:
        header = rules.literal(f"<|channel|>{channel}<|message|>")
        return f"({header} {rules.through('<|end|>')} {rules.literal('<|start|>assistant')})?"

    answer = "TEXT" if free else answer
    if continues:
        if not answer:
            message = "This model cannot add a call to a message. Leave out continue_final_message."
            raise InvalidRequest(message, "tool_choice")
        return answer
    headers = " | ".join(rules.literal(f"<|channel|>final{kind}<|message|>") for kind in ("", " <|constrain|>json"))
    ways = [f"({headers}) {answer}"] if answer else []
    ways += [f"{aside('commentary') if free else ''} ({call})"] if call else []
    return f"{aside('analysis')} ({' | '.join(ways)})"
