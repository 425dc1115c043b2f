"""Published models give sensible text after `compile_generation`."""

import pytest
import torch

import fa_fused
from support.compiling import DEVICE
from support.decoders import transformers
from support.generating import GRAPH, how

pytestmark = pytest.mark.download


def loaded(kind, name, backend, **options):
    model = getattr(transformers, kind).from_pretrained(name, **options).to(DEVICE)
    return fa_fused.hf.compile_generation(model, backend=backend)


def test_smollm2_answers_a_padded_batch_and_stops_at_a_string(our_backend):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = loaded("AutoModelForCausalLM", name, our_backend, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = ["The capital of Italy is Rome. The capital of France is", "One, two, three,"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)

    def answers(**options):
        tokens = model.generate(**inputs, max_new_tokens=4, **options)
        return tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], True)

    assert answers(stop_strings=[".", "five"], tokenizer=tokenizer) == [" Paris.", " four, five"]
    assert how(model) == ("transformers", GRAPH)
    capital, count = answers(past_key_values=fa_fused.hf.FP8Cache(model.config, 32))
    assert capital.startswith(" Paris.") and count == " four, five,"
    assert how(model) == ("fa_fused", GRAPH)
    assert len(fa_fused.report_of(model).graphs) == 6


def test_t5_translates(backend):
    model = loaded("AutoModelForSeq2SeqLM", "google-t5/t5-small", backend)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    inputs = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    tokens = model.generate(**inputs.to(DEVICE), max_new_tokens=10)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist klein."


def test_whisper_hears_what_it_heard_before(backend):
    plain = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny").to(DEVICE)
    model = loaded("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", backend)
    sound = torch.randn(1, 80, 3000, device=DEVICE)
    ours, before = (x.generate(sound, language="en", max_new_tokens=8) for x in (model, plain))
    assert ours.numel() and torch.equal(ours, before)
    assert how(model) == ("transformers", "eager")
