"""What is done for an environment before the launch, while a network and the client are within reach."""

import os
from typing import Any, Dict, List, Optional

from offsite.agent.environments import assembly
from offsite.agent.environments.builder import NoIndex, NotBuilt, Order, Unavailable
from offsite.agent.runs.spec import with_paths
from offsite.agent.schedulers import scheduler_of
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.dependencies.project import project_of
from offsite.shared.dependencies.tools import needs_uv
from offsite.shared.errors import OffsiteError, encode_error
from offsite.shared.wire import Json

from .server import Session, request


@request
def look_ahead(session: Session[Any], *, draft: Json, secrets: Dict[str, str], wheels_sent: bool) -> Optional[Json]:
    """Builds on a login node, since compute nodes may have no network. A plain host builds in the run.

    Streams notes. Returns the `wheels` that the client should send, and whether it then `builds`; the `error` that the
    run will probably meet; `notices`; or whether the host is `self_sufficient`: it builds in the run, and has
    needed no help.
    """
    spec = with_paths(draft, session.root, None)
    job = spec["job"]
    builds = scheduler_of(spec).queues_attempts
    installs = any(table.get("requirements") for table in (job, *job["environments"].values()))
    if not (builds or installs or needs_uv(spec)):
        return {"self_sufficient": True}
    if builds and job["cluster"] and (job["modules"] or job["modules_file"] or job["activate"]):
        return None  # another cluster's software may not even start on this CPU
    variables = dict({name: fill_text(value, spec["vars"]) for name, value in job["env"].items()}, **secrets)
    with assembly.temporary_folder(spec["scratch"]) as temporary:
        say = session.send if builds else lambda _: None
        project, hidden = project_of(spec), list(secrets.values())
        order = Order(spec, project, dict(os.environ), variables, hidden, say, temporary, builds, None, not wheels_sent)
        notices: List[str] = []
        order = order._replace(announce=session.send if builds else notices.append)
        try:
            builder = assembly.first_that_works(order, assembly.choices(spec))
            return {"self_sufficient": builder.unaided and not builds and not notices, "notices": notices}
        except NoIndex as error:
            return {"wheels": error.wanted, "builds": builds} if error.wanted else {"error": encode_error(error)}
        except (NotBuilt, Unavailable):
            return {"notices": notices}  # the node may have what this machine lacks
        except OffsiteError as error:
            return {"error": encode_error(error)} if builds else None
