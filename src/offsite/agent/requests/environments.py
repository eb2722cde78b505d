"""What is done for an environment before the launch, while a network and the client are within reach."""

import os
from typing import Dict, List

from offsite.agent.environments.assembly import first_that_works
from offsite.agent.environments.builder import BuildRequest, NoIndex, NotBuilt, Unavailable
from offsite.agent.environments.cache import cache_folder
from offsite.agent.runs.spec import with_paths
from offsite.agent.schedulers import scheduler_of
from offsite.shared import files
from offsite.shared.commands.placeholders import fill_text
from offsite.shared.dependencies.project import project_of
from offsite.shared.dependencies.tools import needs_uv
from offsite.shared.errors import OffsiteError
from offsite.shared.replies import LookAhead
from offsite.shared.schema import DraftSpec, PlacedSpec

from .server import Session, request


@request
def look_ahead(session: Session[str], *, draft: DraftSpec, secrets: Dict[str, str], wheels_sent: bool) -> LookAhead:
    """Builds on a login node, since compute nodes may have no network. A plain host builds in the run."""
    spec: PlacedSpec = with_paths(draft, session.root, None)
    job = spec["job"]
    builds = scheduler_of(spec).is_on_cluster
    installs = any(keys["requirements"] for keys in (job, *job["environments"].values()))
    if not (builds or installs or needs_uv(spec)):
        return {"self_sufficient": True}
    if builds and job["cluster"] and (job["modules"] or job["modules_file"] or job["activate"]):
        return {}  # another cluster's software may not even start on this CPU
    variables = {**{name: fill_text(value, spec["vars"]) for name, value in job["env"].items()}, **secrets}
    temporary = os.path.join(cache_folder(spec["scratch"]), "launch-" + files.unique_word())
    notices: List[str] = []
    project, hidden, say = project_of(spec), list(secrets.values()), session.send if builds else lambda _: None
    build = BuildRequest(spec, project, dict(os.environ), variables, hidden, say, temporary, builds)
    build = build._replace(may_ask_for_wheels=not wheels_sent, announce=session.send if builds else notices.append)
    try:
        builder = first_that_works(build)
        return {"self_sufficient": builder.self_sufficient and not builds and not notices, "notices": notices}
    except NoIndex as error:
        return {"missing": error.missing, "builds": builds} if error.missing else {"error": str(error)}
    except (NotBuilt, Unavailable):
        return {"notices": notices}  # the node may have what this machine lacks
    except OffsiteError as error:
        return {"error": str(error)} if builds else {}
    finally:
        files.remove_tree(temporary)
