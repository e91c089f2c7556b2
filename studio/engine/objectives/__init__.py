"""Training methods. Each turns a micro-batch into a summed loss, and owns its reference or teacher."""

from studio.engine.hooks import Session
from studio.engine.objectives.base import Objective
from studio.engine.objectives.distill import Distill
from studio.engine.objectives.dpo import Dpo
from studio.engine.objectives.orpo import Orpo
from studio.engine.objectives.sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "orpo": Orpo, "distill": Distill}


def create(session: Session) -> Objective:
    return OBJECTIVES[session.config.objective.kind](session)
