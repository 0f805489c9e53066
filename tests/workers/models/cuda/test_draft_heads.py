"""EAGLE-3 heads on the GPU's path, against the reference that tests/heavy/check_eagle.py holds to `speculators`."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform, or is not installed")

from tandem.workers.checkpoint.base import open_head
from tandem.workers.checkpoint.weights import Weights
from tandem.workers.models.base import Part
from tandem.workers.models.eagle.load import build_on_gpu
from tandem.workers.models.eagle.tensors import HeadTensors
from tests.workers.models.cuda.models import load, save_random
from tests.workers.models.eagle.heads import VARIANTS, Reference, draft_logits, write_head

pytestmark = pytest.mark.usefixtures("quiet_interpreter")

TOKENS, KNOWN = [5, 9, 2, 77, 31], 3
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("kind", "variant"), [("llama", "norm_before_residual"), ("starcoder2", "fc_norm and norm_output")]
)
def test_a_head_gives_its_logits_at_every_depth_for_a_fused_target_or_one_in_its_own_class(tmp_path, kind, variant):
    folder, (options, layer) = tmp_path / "target", VARIANTS[variant]
    module = save_random(folder, kind, num_hidden_layers=1, **ONE_HEAD)
    written = write_head(
        tmp_path / "head", folder, options | {"eagle_aux_hidden_state_layer_ids": [0, 1]}, layer | ONE_HEAD
    )
    target, config = load(folder, part=Part(aux_layers=(0, 1))), open_head(written)
    head = build_on_gpu(
        config, HeadTensors(config, Weights("head", tmp_path / "head"), Weights("tiny", folder)), 2, target
    )
    expected = Reference(written, module)(TOKENS, KNOWN)
    torch.testing.assert_close(draft_logits(target, head, TOKENS, KNOWN), expected, atol=2e-4, rtol=0)
