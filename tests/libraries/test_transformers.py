import peft
import pytest
import torch
import transformers

import torchguard

from ..support import raises_plainly, refusal


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens))


def tokens(length, device="cpu"):
    return (torch.arange(2 * length).view(2, length) * 7 % 99 + 1).to(device)


def plain_failure_then_refusal(call):
    with raises_plainly():
        call()
    return refusal(call)


def train_classifier(num_labels, folder, data=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=100, num_labels=num_labels, **sizes)
    )
    return train(
        model, data or [{"input_ids": tokens(8)[0], "labels": row % 5} for row in range(20)], folder, **options
    )


def train(model, data, folder, **options):
    usual = {"max_steps": 3, "per_device_train_batch_size": 20, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, report_to=[], **{**usual, **options})
    return transformers.Trainer(model, arguments, train_dataset=data).train().training_loss


@pytest.mark.parametrize("options", [{}, {"dataloader_num_workers": 1}, {"label_smoothing_factor": 0.1}])
def test_trainer_names_the_sample_while_it_accumulates(options, tmp_path):
    data = [{"input_ids": tokens(8)[0], "labels": row % 5} for row in range(240)]
    data[77]["labels"] = 8
    error = refusal(train_classifier, 5, tmp_path, data, gradient_accumulation_steps=4, **options)
    assert error.samples == (77,) and 'dataset[77] (at batch["labels"][' in str(error) and "a rare class" in str(error)
    assert "BertForSequenceClassification.classifier" in str(error)


def test_labels_that_gpt2_shifts(tmp_path):
    data = [{"input_ids": (ids := torch.randint(100, (8,))), "labels": ids.clone()} for _ in range(60)]
    data[31]["labels"][5] = 100
    assert refusal(train, gpt2(), data, tmp_path).samples == (31,)


@pytest.mark.parametrize("level", ["step", "op"])
def test_trainer_under_finite(level, tmp_path):
    expected = train_classifier(5, tmp_path, gradient_accumulation_steps=2, per_device_train_batch_size=5)
    with torchguard.guard(finite=level) as report:
        assert train_classifier(5, tmp_path, gradient_accumulation_steps=2, per_device_train_batch_size=5) == expected
    assert report.checks["finite"] == 9 and not report.unchecked


def test_trainer_clips_and_the_op_is_still_named(tmp_path):
    model = gpt2()
    model.transformer.h[0].ln_2.register_forward_hook(lambda module, args, output: (output * 0).sqrt())
    data = [{"input_ids": (ids := torch.randint(100, (8,))), "labels": ids} for _ in range(60)]
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite="op"):
        train(model, data, tmp_path)
    assert (caught.value.phase, caught.value.op, caught.value.module) == ("backward", "sqrt", "transformer.h.0.ln_2")


@pytest.mark.parametrize("level", ["step", "op"])
def test_trainer_with_every_label_ignored(level, tmp_path):
    data = [{"input_ids": torch.randint(100, (8,)), "labels": torch.full((8,), -100)} for _ in range(60)]
    with pytest.raises(torchguard.NonFiniteError, match="is ignore_index"), torchguard.guard(finite=level):
        train(gpt2(), data, tmp_path)


def test_accelerate_fetches_ahead():
    import accelerate

    labels = torch.arange(200) % 3
    labels[150] = 7
    loader = accelerate.Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(labels, 16, shuffle=True))
    error = refusal(lambda: [torch.nn.functional.cross_entropy(torch.zeros(len(each), 3), each) for each in loader])
    assert error.samples == (150,)


@pytest.mark.filterwarnings("ignore")
def test_llama_with_flex_attention_and_a_padding_mask(fresh_compiler):
    def logits():
        torch.manual_seed(0)
        torch._dynamo.reset()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=100, attn_implementation="flex_attention", **sizes)
        with torch.no_grad():
            # A whole block: on AVX2, plain torch cannot compile the mask of a part of one.
            mask = (torch.arange(128) < torch.tensor([[128], [9]])).long()
            return transformers.LlamaForCausalLM(config)(tokens(128), attention_mask=mask).logits

    expected = logits()
    # What goes unchecked is counted as it is compiled, which a graph from an earlier run's cache is not.
    with torchguard.guard() as report, torch._inductor.config.patch(force_disable_caches=True):
        assert torch.equal(logits(), expected)
    assert "the function inside a compiled flex_attention" in report.unchecked


def test_trainer_with_too_few_labels(tmp_path):
    message = str(plain_failure_then_refusal(lambda: train_classifier(2, tmp_path)))
    assert "set num_labels to 5" in message and "BertForSequenceClassification.classifier" in message
    assert ".train()" in message and "inside  transformers/" in message


def test_trainer_reaches_the_same_loss(tmp_path):
    expected = train_classifier(5, tmp_path)
    with torchguard.guard() as report:
        assert train_classifier(5, tmp_path) == expected
    assert report.checks["cross_entropy"] == 3


def test_an_added_token_with_no_resize():
    model, ids = gpt2(), tokens(8)
    ids[1, 3] = 100
    error = plain_failure_then_refusal(lambda: model(ids, labels=ids))
    assert (error.module, error.position) == ("transformer.wte", (1, 3)) and "resize_token_embeddings" in str(error)
    model.resize_token_embeddings(101)
    with torchguard.guard():
        assert model(ids, labels=ids).loss.isfinite()


@pytest.mark.parametrize(
    "call",
    [lambda model: model(tokens(17), labels=tokens(17)), lambda model: model.generate(tokens(8), max_new_tokens=12)],
)
def test_input_longer_than_the_position_table(call):
    error = plain_failure_then_refusal(lambda: call(gpt2()))
    assert error.module == "transformer.wpe" and "split or truncate" in str(error) and "resize" not in str(error)


def test_sampling_from_nan_logits():
    model = gpt2()
    model.transformer.h[1].mlp.c_fc.weight.data[0] = float("nan")
    error = plain_failure_then_refusal(lambda: model.generate(tokens(4), do_sample=True, max_new_tokens=2))
    assert error.op == "multinomial" and "inside  transformers/generation" in str(error)
    assert "the parameter GPT2LMHeadModel.transformer.h.1.mlp.c_fc.weight already holds NaN" in str(error)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model(tokens(16), labels=tokens(16)).loss,
        lambda model: model.generate(tokens(4), max_new_tokens=6, do_sample=True),
        lambda model: model.generate(tokens(4), max_new_tokens=6, num_beams=3),
    ],
)
def test_a_correct_run_is_identical(call):
    expected = call(gpt2())
    with torchguard.guard() as report:
        assert torch.equal(call(gpt2()), expected)
    assert report.checks and not report.unchecked


@pytest.mark.cuda
@pytest.mark.parametrize("length, skip, added", [(16, (), 3), (12, (), 4), (12, "index", 3)])
def test_waits_added_to_a_training_step(length, skip, added, gpu_values, stand_in):
    """Two embeddings and the loss. For a padded batch, transformers also builds the mask with `x[i, j]`."""
    model, ids = gpt2().cuda(), tokens(16, "cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    mask = (torch.arange(16) < length).long().repeat(2, 1).cuda()

    def waits():
        with stand_in.measure() as seen:
            model(ids, attention_mask=mask, labels=ids).loss.backward()
            optimizer.step()
        return seen.stream_waits + seen.event_waits

    waits()
    plain = waits()
    torchguard.enable(skip=skip)
    for _ in range(4):  # in which it looks for mistakes
        waits()
    assert waits() - plain == added


@pytest.mark.parametrize("checkpoints", [False, True])
def test_an_overflow_in_a_frozen_layer_under_lora(checkpoints):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes)).half()
    for layer in (base.model.layers[1].mlp.up_proj, base.model.layers[1].mlp.gate_proj):
        layer.weight.data.mul_(3e4)
    if checkpoints:
        base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).train()
    with pytest.raises(torchguard.NonFiniteError) as caught, torchguard.guard(finite="step"):
        model(tokens(8), labels=tokens(8)).loss.backward()
    source = str(caught.value).splitlines()[1]
    assert "layers.1" in source and "None" not in source, source
    assert caught.value.module is None
