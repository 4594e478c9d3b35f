import pytest

from layerwise.api.errors import InputError
from layerwise.api.job import JobSpec
from tests.controller.documents import model_spec, program_role, program_spec


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (model_spec(evaluator={}), "evaluator is only for a program"),
        (model_spec(workers={"restartPolicy": "Never"}), "workers.restartPolicy"),
        (model_spec(workers={"replicas": 0}), "workers.replicas is 0"),
        (model_spec(chief={"replicas": 2}), "at most one chief"),
        (model_spec(workers={"template": {"containers": []}}), "unknown field 'containers'"),
        (program_spec(training={"epochs": 2}), "training is only for a model"),
        (program_spec(chief=None, workers=program_role(0)), "a chief or at least one worker"),
        (program_spec(evaluator={}), "evaluator has no image"),
    ],
)
def test_roles_and_fields_that_make_no_sense_together_are_refused_by_name(spec, cause):
    with pytest.raises(InputError, match=cause):
        JobSpec.parse(spec, "spec")
