"""A loopback stand-in for Dataflow's API. It records jobs and runs none."""

import json
import os

from tests.support.proxy import Proxy, Reply

JOB_ID = "2030-01-02_03_04_05-678"


class Dataflow(Proxy):
    def __init__(self, gcs):
        super().__init__(self._answer)
        self.jobs, self.state, self.errors = [], "RUNNING", []
        self.environment = os.environ | {"STORAGE_EMULATOR_HOST": gcs.url}
        # Only the name localhost makes Beam speak REST.
        self.options = [
            *("--runner", "dataflow", "--project", "my-project", "--region", "us-central1"),
            *("--temp_location", f"{gcs.root}/tmp", "--no_auth"),
            *("--dataflow_endpoint", f"http://localhost:{self.server_port}"),
        ]

    def _answer(self, request):
        assert request.path.startswith("/v1b3/projects/my-project/locations/us-central1/jobs")
        if request.method == "POST":
            self.jobs.append(json.loads(request.body))
        if request.path.endswith("/messages"):
            important = {"messageImportance": "JOB_MESSAGE_ERROR"}
            return reply({"jobMessages": [{"messageText": e} | important for e in self.errors]})
        return reply({"id": JOB_ID, "currentState": f"JOB_STATE_{self.state}"})


def reply(body, status=200):
    return Reply(status, {"Content-Type": "application/json"}, json.dumps(body).encode())
