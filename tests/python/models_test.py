"""Real architectures, in small sizes."""

import copy
from functools import partial

import shardlib.torch as slt
import torch
from harness import STRATEGIES, Case, made, on_ranks
from nets import WORDS, features, tokens
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

COMMON = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 18,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "initializer_range": 0.2,
}


def gpt2():
    sizes = {"n_embd": 15, "n_head": 3, "n_layer": 2, "n_positions": 31, "initializer_range": 0.2}
    return GPT2LMHeadModel(GPT2Config(**COMMON, **sizes))


def llama():
    return LlamaForCausalLM(LlamaConfig(**COMMON, **SIZES, num_key_value_heads=1))


def t5():
    sizes = {"d_model": 15, "d_kv": 5, "d_ff": 23, "num_layers": 2, "num_heads": 3}
    return T5ForConditionalGeneration(T5Config(**COMMON, **sizes, decoder_start_token_id=0))


def bert():
    return BertForMaskedLM(BertConfig(**COMMON, **SIZES, max_position_embeddings=31))


def mixtral():
    routing = {"num_local_experts": 7, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    sizes = SIZES | {"hidden_size": 24, "intermediate_size": 40}  # grouped products need eights
    return MixtralForCausalLM(MixtralConfig(**COMMON, **sizes, **routing, num_key_value_heads=1))


def lora(**options):
    config = LoraConfig(
        r=3, task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], **options
    )
    return get_peft_model(llama(), config)


def language_loss(model, rank):
    ids = tokens(2, 4 + rank)
    return model(input_ids=ids, labels=ids).loss


def train_language(run):
    run.train(loss_of=partial(language_loss, run.model), count=2)


def generated(model, rank, **options):
    """The prompt and the length differ by rank."""
    torch.manual_seed(rank)
    prompt, count = tokens(1, 3 + rank), 5 - 2 * rank
    return model.generate(input_ids=prompt, min_new_tokens=count, max_new_tokens=count, **options)


def train_and_generate(run):
    train_language(run)
    run.model.eval()
    output = generated(run.model, slt.rank(), output_logits=True, return_dict_in_generate=True)
    run.note("the tokens", output.sequences)
    run.note("their logits", torch.cat(output.logits))


class Transformers(Case):
    def test_gpt2(self):
        self.compare(gpt2, train_and_generate)

    def test_llama(self):
        self.compare(llama, train_and_generate)

    def test_t5_whose_generate_calls_the_encoder_by_itself(self):
        self.compare(t5, train_and_generate)

    def test_bert(self):
        self.compare(bert, train_language)

    def test_a_mixture_of_experts_with_its_router_loss(self):
        self.compare(mixtral, train_language)

    def test_the_other_strategies(self):
        for strategy in STRATEGIES[1:]:
            self.compare(gpt2, train_and_generate, strategy=strategy, copying_gather=True)

    def test_both_kinds_of_checkpointing(self):
        for is_reentrant in (False, True):

            def train(run, is_reentrant=is_reentrant):
                run.model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
                train_language(run)

            with self.subTest(is_reentrant=is_reentrant):
                self.compare(gpt2, train)

    def test_bfloat16_gives_the_logits_and_gradients_of_a_model_in_bfloat16(self):
        for make in (gpt2, llama, t5, bert, mixtral):
            with self.subTest(make.__name__):
                model, plain = slt.fully_shard(made(make), param_dtype=torch.bfloat16), made(make)
                for parameter in plain.parameters():  # its buffers stay float32
                    parameter.data = parameter.data.bfloat16()
                ids, outputs = tokens(), []
                for each in (model, plain):
                    outputs.append(each.eval()(input_ids=ids, labels=ids))
                    outputs[-1].loss.backward()
                # The router's float32 weights are an input of the experts, and so are rounded.
                tolerance = 2**-4 if make is mixtral else 0
                self.assert_close(outputs[0].logits, outputs[1].logits, tolerance)
                for own, other in zip(model.parameters(), plain.parameters(), strict=True):
                    error = (own.grad - other.grad).abs().max()
                    self.assertLessEqual(error, (2**-6 + tolerance) * other.grad.abs().max())

    @on_ranks(2, 3)
    def test_sampling_and_beams_on_one_rank_alone(self):
        model, plain = slt.fully_shard(made(llama), copying_gather=True), made(llama)
        if slt.rank() == 1:
            for options in ({"do_sample": True}, {"num_beams": 3}):
                self.assert_close(generated(model, 0, **options), generated(plain, 0, **options), 0)
        slt.barrier()


class Lora(Case):
    def test_training_and_generating(self):
        self.compare(partial(lora, lora_dropout=0.1, modules_to_save=["norm"]), train_and_generate)

    def test_the_base_as_a_reference_with_checkpoints(self):
        def train(run):
            model = run.model
            model.gradient_checkpointing_enable()
            model.enable_input_require_grads()

            def loss_of(rank):
                with torch.no_grad(), model.disable_adapter():
                    reference = language_loss(model, rank)
                return (language_loss(model, rank) - reference).sigmoid()

            run.train(loss_of=loss_of, count=2)

        self.compare(partial(lora, use_dora=True), train)

    def test_merging_into_the_base(self):
        def train(run):
            train_language(run)
            run.note("a copy's", language_loss(copy.deepcopy(run.model).merge_and_unload(), 0))
            run.note("its own", language_loss(run.model.merge_and_unload(), 0))

        self.compare(lora, train)


class Experts(nn.Module):
    """Each expert is a unit, and a rank calls only those that its tokens choose."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(13, 9)
        self.experts = nn.ModuleList(nn.Linear(13, 5) for _ in range(9))

    def forward(self, _rank):
        x = features()
        weights, choices = self.router(x).softmax(1).max(1)
        outputs = (self.experts[choice](row) for choice, row in zip(choices, x, strict=True))
        return (weights @ torch.stack(list(outputs))).square().sum()


def convolutional():
    def stage(inputs, outputs, **options):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, **options)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())

    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 5))
    return nn.Sequential(stage(3, 7), stage(7, 7, groups=7), stage(7, 7, stride=2), *head)


def image_loss(model, rank):
    return model(features(4, 3, 9, 7) + rank).float().logsumexp(1).mean()


class Others(Case):
    def test_a_convolutional_net_with_batch_norms(self):
        def train(run):
            run.train(loss_of=partial(image_loss, run.model))
            run.loss(partial(image_loss, run.model.eval()))

        self.compare(convolutional, train)
        self.compare(lambda: convolutional().to(memory_format=torch.channels_last), train)

    def test_batch_norms_stay_float32_under_bfloat16(self):
        model = slt.fully_shard(made(convolutional), param_dtype=torch.bfloat16)
        plain = made(convolutional)
        for module in plain.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.bfloat16()
        x = features(4, 3, 9, 7)
        self.assert_close(model(x), plain(x.bfloat16()), 0)
        self.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), 0)

    def test_recurrent_nets(self):
        def train(run):
            run.train(loss_of=lambda rank: run.model(features(3 + rank, 2, 5))[0].sin().sum())

        self.compare(partial(nn.LSTM, 5, 7, num_layers=2, bidirectional=True), train)
        self.compare(partial(nn.GRU, 5, 7), train)

    def test_an_lstm_in_bfloat16(self):
        model = slt.fully_shard(made(partial(nn.LSTM, 5, 7)), param_dtype=torch.bfloat16)
        plain, x = made(partial(nn.LSTM, 5, 7)).bfloat16(), features(3, 2, 5)
        for _ in range(2):
            outputs = [model(x)[0], plain(x.bfloat16())[0]]
            self.assert_close(*outputs, 0)
            sum(outputs).sum().backward()
        self.assert_close(model.weight_hh_l0.grad.bfloat16(), plain.weight_hh_l0.grad, 2**-7)

    def test_pytorchs_transformer_and_its_fast_path(self):
        def make():
            layer = nn.TransformerEncoderLayer(14, 2, 19, batch_first=True)
            return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

        def train(run):
            def loss_of(_rank):
                return run.model(features(2, 5, 14)).sin().mean()

            run.train(loss_of=loss_of, count=2)
            run.model.eval()
            with torch.no_grad():
                run.loss(loss_of)

        self.compare(make, train)

    def test_experts_that_only_some_ranks_call(self):
        self.compare(Experts, lambda run: run.train(count=4))
