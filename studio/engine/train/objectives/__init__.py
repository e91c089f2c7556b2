"""Training methods. Each turns a micro-batch into a summed loss, and owns its reference or teacher."""

from studio.engine.train.objectives.base import Objective
from studio.engine.train.objectives.distill import Distill
from studio.engine.train.objectives.dpo import Dpo
from studio.engine.train.objectives.orpo import Orpo
from studio.engine.train.objectives.sft import Sft
from studio.engine.train.session import Session

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "distill": Distill}


def create(session: Session) -> Objective:
    return OBJECTIVES[session.config.objective.kind](session)
