#!/usr/bin/env bash
# Builds the project's images with no Docker and no registry, and unpacks them into FOLDER/containerd. Needs root.
#   images.sh FOLDER [HOST_PATH...]
# Each HOST_PATH is mounted among the images' Python packages during the build, so that it counts as installed.
set -euo pipefail
folder=$(realpath -m "$1"); shift
root=$(realpath "$(dirname "$0")/../..")
rm -f "$folder/tmp/image.tar"
mkdir -p "$folder/tmp"
printf '[storage]\ndriver = "overlay"\ngraphroot = "%s/store"\nrunroot = "%s/run"\n' "$folder" "$folder" >"$folder/storage.conf"
printf '[network]\nnetwork_config_dir = "%s/cni"\n' "$folder" >"$folder/containers.conf"
export CONTAINERS_STORAGE_CONF=$folder/storage.conf CONTAINERS_CONF=$folder/containers.conf BUILDAH_ISOLATION=chroot

# A stand-in for python:3.11-slim-bookworm.
if ! buildah inspect --type image localhost/base >/dev/null 2>&1; then
  rootfs=$folder/rootfs
  rm -rf --one-file-system "$rootfs"
  mmdebstrap --quiet --variant=essential --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/'{doc,locale,man}'/*' --include=python3-pip,libstdc++6,passwd,catatonit bookworm "$rootfs"
  rm "$rootfs"/usr/lib/python3*/EXTERNALLY-MANAGED
  ln -s /usr/bin/python3 "$rootfs/usr/local/bin/python"
  bundle=/etc/ssl/certs/ca-certificates.crt
  cp $bundle "$rootfs$bundle" # builds trust what this machine trusts
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$rootfs" /
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env SSL_CERT_FILE=$bundle --env PIP_CERT=$bundle "$container"
  sandbox=$(buildah from scratch)
  buildah add --quiet "$sandbox" "$rootfs/usr/bin/catatonit" /
  buildah config --entrypoint '["/catatonit", "-P"]' "$sandbox"
  buildah commit --quiet --rm "$sandbox" localhost/pause
  buildah commit --quiet --rm "$container" localhost/base
  rm -rf --one-file-system "$rootfs"
fi

mounts=()
for path in "$@"; do mounts+=(--volume "$path:/usr/local/lib/python3.11/dist-packages/${path##*/}:ro"); done
export TMPDIR=$folder/tmp
BUILDER=buildah "$root/images/build.sh" --cpu -- --build-arg BASE=localhost/base --layers --pull-never "${mounts[@]}"

# Unpacked once here. Each node starts from hard links to the result.
rm -rf --one-file-system "$folder/containerd"
export CONTAINERD_ADDRESS=$folder/sock CONTAINERD_NAMESPACE=k8s.io
printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n' >"$folder/containerd.toml"
containerd --config "$folder/containerd.toml" --root "$folder/containerd" --state "$folder/state" \
  --address "$CONTAINERD_ADDRESS" &>"$folder/containerd.log" &
trap "kill $!; wait" EXIT
for image in $(buildah images --format '{{.Name}}:{{.Tag}}' | grep -E '^localhost/(pause|layerwise-)'); do
  buildah push --quiet "$image" "docker-archive:$TMPDIR/image.tar:$image"
  ctr images import "$TMPDIR/image.tar"
  rm "$TMPDIR/image.tar"
done
