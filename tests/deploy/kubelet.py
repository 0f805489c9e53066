"""What a kubelet does with a pod, for a test host: volumes, environment, user, command and probes."""

import os
import signal

from tests.deploy.hosts import Box, boxed
from tests.deploy.manifests import of_kind
from tests.deploy.tools import wait_until


class Pod:
    def __init__(self, manifest, host, image, folder, *, objects, secrets, names):
        """`secrets` maps a Secret's name to its data, and `names` is the cluster's DNS."""
        self.manifest, self.host, self.image, self.secrets = manifest, host, image, secrets
        self.objects, self.folder = objects, folder / host.name
        self.folder.mkdir(exist_ok=True)
        names = {"localhost": "127.0.0.1", host.name: host.address, **names}
        (self.folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        self.boxes = []

    @property
    def main(self):
        return self.manifest["spec"]["containers"][0]

    def start(self, index=0, env=(), read=()):
        spec = self.manifest["spec"]
        container, volumes = spec["containers"][index], {volume["name"]: volume for volume in spec["volumes"]}
        read, write = {**self.image.read, "/etc/hosts": self.folder / "hosts", **dict(read)}, {}
        for mount in container["volumeMounts"]:
            (read if mount.get("readOnly") else write)[mount["mountPath"]] = self._volume(volumes[mount["name"]])
        values = {entry["name"]: self._value(entry) for entry in container.get("env", [])}
        words = boxed(
            self.image.root,
            container["command"] + container["args"],
            host=self.host,
            env=self.image.env | {name: value for name, value in values.items() if value is not None} | dict(env),
            read=read,
            write=write,
            user=(spec["securityContext"]["runAsUser"], spec["securityContext"]["runAsGroup"]),
            cwd=self.image.cwd,
            read_only=container["securityContext"]["readOnlyRootFilesystem"],
        )
        box = Box(words, self.folder / f"{container['name']}.log")
        self.host.network.callback(box.kill)
        self.boxes.append(box)
        return self

    def passes(self, probe):
        assert self.boxes[0].process.poll() is None, f"the container exited\n{self.log()}"
        get = self.main[probe]["httpGet"]
        port = {entry["name"]: entry["containerPort"] for entry in self.main.get("ports", [])}.get(get["port"])
        url = f"{get.get('scheme', 'http').lower()}://{self.host.address}:{port or get['port']}{get['path']}"
        return self.host.network.fetches(url)

    def wait_for(self, *probes):
        for probe in probes or ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_until(lambda probe=probe: self.passes(probe), f"a pass of {self.host.name}'s {probe}", 400, self.log)
        return self

    def delete(self):
        """The main container's exit status, which must come within the grace period."""
        self.boxes[0].signal(signal.SIGTERM)
        return self.boxes[0].process.wait(self.manifest["spec"]["terminationGracePeriodSeconds"])

    def log(self):
        return "\n".join(box.log() for box in self.boxes)

    def _value(self, entry):
        match entry:
            case {"value": value}:
                return value
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return {"status.podIP": self.host.address, "metadata.name": self.host.name}[path]
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key, "optional": True}}}:
                return self.secrets.get(name, {}).get(key)
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self.secrets[name][key]
        raise AssertionError(f"cannot resolve {entry}")

    def _volume(self, volume):
        folder, files = self.folder / volume["name"], {}
        match volume:
            case {"persistentVolumeClaim": {"claimName": name}}:
                folder = self.folder.with_name(self._named("PersistentVolumeClaim", name)["metadata"]["name"])
            case {"configMap": {"name": name}}:
                files = self._named("ConfigMap", name)["data"]
            case {"secret": {"secretName": name}}:
                files = self.secrets[name]
        folder.mkdir(exist_ok=True)
        if "persistentVolumeClaim" in volume:  # a new disk is root's, and writable only through fsGroup
            os.chown(folder, 0, self.manifest["spec"]["securityContext"]["fsGroup"])
        folder.chmod(0o777 if "emptyDir" in volume else 0o775)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _named(self, kind, name):
        (item,) = (item for item in of_kind(self.objects, kind) if item["metadata"]["name"] == name)
        return item
