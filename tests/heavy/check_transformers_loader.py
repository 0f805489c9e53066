"""`load_module` against `from_pretrained`, on a tiny checkpoint of every served class that takes the zoo's sizes."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tandem.workers.checkpoint.weights import Weights
from tandem.workers.models.support import read_config
from tandem.workers.models.transformers_loader import load_module, widen
from tandem.workers.models.transformers_support import build_without_weights
from tests.workers.models import zoo

SIZES = zoo.SIZES | zoo.EXPERTS | {"num_experts": 4, "n_routed_experts": 4, "moe_intermediate_size": 24}
MOST_PARAMETERS = 5e6


def tensors_of(module):
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_class_gets_the_tensors_that_from_pretrained_gives_it(tmp_path, kind):
    try:
        config = AutoConfig.for_model(kind, **SIZES)
        with torch.device("meta"):
            assert (
                not config.sub_configs and AutoModelForCausalLM.from_config(config).num_parameters() < MOST_PARAMETERS
            )
        build_without_weights(kind, config)  # refuses a class that is not served
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        config, expected = read_config(kind, tmp_path), tensors_of(AutoModelForCausalLM.from_pretrained(tmp_path))
    except Exception as error:  # transformers has no one type for sizes that a class does not take
        pytest.skip(f"no tiny {kind}: {error}")
    found = tensors_of(widen(load_module(Weights(kind, tmp_path), config, torch.float32), torch.device("cpu")))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
