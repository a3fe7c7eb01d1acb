"""The commands and settings in deploy/, read out of the files."""

import re
import shlex
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"


def instructions(name):
    """The words of each Dockerfile instruction of this name."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ")
    return [shlex.split(rest) for rest in re.findall(rf"^{name} (.*)", text, re.MULTILINE)]


def image_environment():
    return dict(word.split("=") for words in instructions("ENV") for word in words)


def manifests():
    return [item for path in sorted(DEPLOY.glob("kubernetes/*.yaml")) for item in yaml.safe_load_all(path.read_text())]


def containers(system):
    """The scheduler, the worker and the fit, by those names."""
    if system == "compose":
        return yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    pods = [item["spec"]["template"]["spec"] for item in manifests() if "template" in item["spec"]]
    return {container["name"]: container for pod in pods for container in pod["containers"]}
