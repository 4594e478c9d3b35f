#!/usr/bin/env bash
# Builds the project's images with no Docker and no registry, as archives in FOLDER. Needs root.
#   images.sh FOLDER [HOST_PATH...]
# Each HOST_PATH is mounted among the images' Python packages during the build, so that it counts as installed.
set -euo pipefail
folder=$(realpath -m "$1"); shift
root=$(realpath "$(dirname "$0")/../..")
mkdir -p "$folder/tmp"
printf '[storage]\ndriver = "overlay"\ngraphroot = "%s/store"\nrunroot = "%s/run"\n' "$folder" "$folder" >"$folder/storage.conf"
printf '[network]\nnetwork_config_dir = "%s/cni"\n' "$folder" >"$folder/containers.conf"
export CONTAINERS_STORAGE_CONF=$folder/storage.conf CONTAINERS_CONF=$folder/containers.conf BUILDAH_ISOLATION=chroot

# A stand-in for python:3.11-slim-bookworm. It is also the pods' sandbox image.
if ! buildah inspect --type image localhost/base >/dev/null 2>&1; then
  rootfs=$folder/rootfs
  rm -rf --one-file-system "$rootfs"
  mmdebstrap --quiet --variant=essential --include=python3-pip,libstdc++6,passwd,catatonit bookworm "$rootfs"
  rm "$rootfs"/usr/lib/python3*/EXTERNALLY-MANAGED
  ln -s /usr/bin/python3 "$rootfs/usr/local/bin/python"
  bundle=/etc/ssl/certs/ca-certificates.crt
  cp $bundle "$rootfs$bundle" # builds trust what this machine trusts
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$rootfs" /
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env SSL_CERT_FILE=$bundle --env PIP_CERT=$bundle "$container"
  buildah commit --quiet "$container" localhost/base
  buildah config --entrypoint '["catatonit", "-P"]' "$container"
  buildah commit --quiet --rm "$container" localhost/pause
  rm -rf --one-file-system "$rootfs"
fi

mounts=()
for path in "$@"; do mounts+=(--volume "$path:/usr/local/lib/python3.11/dist-packages/${path##*/}:ro"); done
export TMPDIR=$folder/tmp
BUILDER=buildah "$root/images/build.sh" --cpu -- --build-arg BASE=localhost/base --layers --pull-never "${mounts[@]}"

rm -f "$folder"/*.tar
for image in $(buildah images --format '{{.Name}}:{{.Tag}}' | grep -E '^localhost/(pause|layerwise-)'); do
  name=${image#localhost/}
  buildah push --quiet "$image" "docker-archive:$folder/${name%:*}.tar:$image"
done
