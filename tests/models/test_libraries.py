"""Small real architectures from each library: their results, and how much of them we run."""

import copy
from collections import Counter

import diffusers
import pytest
import timm
import torch
import torchvision
import transformers

import miopen_py as mi
from benchmarks import model_zoo
from benchmarks.model_zoo import Model
from miopen_py.torch import optimize


def classifier(name, side=64, **options):
    return Model(lambda: timm.create_model(name, num_classes=10, **options), (3, side, side))


def from_config(kind, config, shape, call=lambda model, x: model(x)[0], **options):
    return Model(lambda: kind(config(**options)), shape, call)


def autoencoder():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=(16, 32), norm_num_groups=8, **blocks)


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=16,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )


MODELS = {
    "timm resnet": classifier("resnet10t"),
    "timm mobilenetv3": classifier("mobilenetv3_small_050"),
    "timm same padding": classifier("tf_mobilenetv3_small_minimal_100", 62),
    "timm convnext": classifier("convnext_atto", depths=(1, 1, 1, 1), conv_mlp=False),
    "timm ghostnet": classifier("ghostnet_050"),
    "timm mobilevit": classifier("mobilevit_xxs"),
    "timm standardised weights": classifier("test_nfnet"),
    "torchvision densenet": Model(
        lambda: torchvision.models.DenseNet(8, (2, 2), 16, num_classes=10), (3, 32, 32)
    ),
    "torchvision shufflenet": Model(
        lambda: torchvision.models.ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 64], 10), (3, 64, 64)
    ),
    "torchvision lraspp": Model(
        lambda: torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
        (3, 64, 64),
        lambda model, x: model(x)["out"],
    ),
    "transformers segformer": from_config(
        transformers.SegformerForSemanticSegmentation,
        transformers.SegformerConfig,
        (3, 64, 64),
        depths=[1] * 4,
        hidden_sizes=[8, 16, 40, 64],
        decoder_hidden_size=32,
    ),
    "transformers hifigan": from_config(
        transformers.SpeechT5HifiGan,
        transformers.SpeechT5HifiGanConfig,
        (12, 80),
        lambda model, x: model(x),
        upsample_initial_channel=64,
        upsample_rates=[4, 4],
        upsample_kernel_sizes=[8, 8],
        initializer_range=0.08,
    ),
    "transformers encodec": from_config(
        transformers.EncodecModel,
        transformers.EncodecConfig,
        (1, 1000),
        lambda model, x: model(x).audio_values,
        num_filters=4,
        hidden_size=16,
        codebook_size=16,
        upsampling_ratios=[4, 2],
    ),
    "diffusers decode": Model(autoencoder, (4, 8, 8), lambda model, z: model.decode(z).sample),
    "diffusers encode": Model(autoencoder, (3, 16, 16), lambda model, x: model.encode(x).latent_dist.mean),
    "diffusers unet": Model(
        unet,
        (4, 8, 8),
        lambda model, *inputs: model(*inputs).sample,
        lambda batch: (torch.full((batch,), 500), torch.randn(batch, 5, 16)),
    ),
    "diffusers wan": Model(
        lambda: diffusers.AutoencoderKLWan(base_dim=8, num_res_blocks=1),
        (16, 2, 2, 2),
        lambda model, z: model.decode(z).sample,
    ),
}
# The least share of the original's normalisations, activations and linear layers that PyTorch no longer runs.
FUSED = dict.fromkeys(MODELS, 1.0)

BETWEEN = (
    "batch_norm group_norm layer_norm relu leaky_relu silu gelu elu hardswish hardsigmoid linear".split()
)


def operators(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return Counter(event.name.removeprefix("aten::").rstrip("_") for event in profile.events())


def error(result, exact):
    assert result.shape == exact.shape
    return float((result - exact).abs().max() / exact.abs().max())


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_results_and_the_share_that_we_run(name):
    entry = MODELS[name]
    model = model_zoo.built(entry, "cpu")
    wide, fast = copy.deepcopy(model).double(), optimize(model, mi.Handle(exclude=["vendor"]))
    x, *others = model_zoo.inputs_of(entry, "cpu")
    for given in (x, x.flip(-1), 2 * x, torch.cat([x, -x]), x):
        inputs = given, *entry.others(len(given))
        exact = entry.call(wide, *(t.double() if t.is_floating_point() else t for t in inputs))
        assert error(entry.call(fast, *inputs), exact) <= max(
            1e-4, 2 * error(entry.call(model, *inputs), exact)
        )
    theirs, left = (operators(lambda one=one: entry.call(one, x, *others)) for one in (model, fast))
    assert theirs["convolution"] and not left["convolution"]
    between = [sum(counts[operator] for operator in BETWEEN) for counts in (left, theirs)]
    assert 1 - between[0] / between[1] >= FUSED[name], f"{between}\n{fast.report()}"


@torch.no_grad()
def test_a_detector_whose_sizes_depend_on_the_data():
    detection = torchvision.models.detection
    entry = Model(
        lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3), (3, 50, 60)
    )
    model = model_zoo.built(entry, "cpu")
    fast = optimize(model, mi.Handle(exclude=["vendor"]))
    for seed in range(3):
        images = [torch.rand(3, 50, 60, generator=torch.Generator().manual_seed(seed))]
        torch.testing.assert_close(
            fast(images)[0]["scores"][:20], model(images)[0]["scores"][:20], rtol=0, atol=1e-3
        )
    assert not operators(lambda: fast(images))["convolution"]


def test_a_pipeline_runs_and_saves_with_optimised_parts(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    denoiser = diffusers.UNet2DModel(
        8, block_out_channels=(16, 16), layers_per_block=1, norm_num_groups=8, **blocks
    )
    pipe = diffusers.DDIMPipeline(denoiser.eval(), diffusers.DDIMScheduler())

    def image(pipe):
        return pipe(
            generator=torch.Generator().manual_seed(0), num_inference_steps=4, output_type="np"
        ).images

    expected = image(pipe)
    pipe.unet = optimize(pipe.unet)
    torch.testing.assert_close(image(pipe), expected, rtol=0, atol=2e-3)
    assert all(layer.solver for layer in pipe.unet.report())
    pipe.save_pretrained(tmp_path)
    torch.testing.assert_close(image(diffusers.DDIMPipeline.from_pretrained(tmp_path)), expected)
