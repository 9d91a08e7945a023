import json
from pathlib import Path

import pytest

from pintune._huggingface.checkpoint import Checkpoint
from pintune._tasks import TASKS, task_type

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(
    ("family", "architecture", "adapter", "kind"),
    [
        ("bert", None, None, "text"),
        ("gpt2", None, None, "text"),
        ("vit", None, None, "image"),
        ("gpt2", "GPT2LMHeadModel", None, "prompt"),
        ("llama", "LLaMAForCausalLM", None, "prompt"),
        ("bert", "MyClassifier", None, "text"),
        ("bert", "BertForMaskedLM", "SEQ_CLS", "text"),
        ("llama", "LlamaForCausalLM", "SEQ_CLS", "text"),
        ("gpt2", "GPT2Model", "CAUSAL_LM", "prompt"),
        ("perceiver", "PerceiverForImageClassificationLearned", None, "image"),
        ("perceiver", "PerceiverForSequenceClassification", None, "text"),
        ("bert", "BertForTokenClassification", None, "token"),
        ("bert", "BertCrfForTokenClassification", None, "token"),
        ("bert", "BertForQuestionAnswering", None, "question"),
        ("t5", "T5ForConditionalGeneration", None, "seq2seq"),
        ("t5", "T5ForConditionalGeneration", "SEQ_CLS", "text"),
        ("bart", "BartForSequenceClassification", None, "text"),
        ("whisper", "WhisperForConditionalGeneration", None, "speech"),
        ("bert", "BertForMultipleChoice", None, None),
        ("wav2vec2", "Wav2Vec2ForCTC", None, None),
    ],
)
def test_a_checkpoint_goes_to_the_first_task_that_takes_it(family, architecture, adapter, kind):
    config = {"model_type": family, "architectures": architecture and [architecture]}
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps(config))
    settings = {"base_model_name_or_path": "base", "task_type": adapter}
    Path("adapter_config.json").write_text(json.dumps(settings))
    checkpoint = Checkpoint("." if adapter else "base")
    assert next((name for name in TASKS if task_type(name).takes(checkpoint)), None) == kind
