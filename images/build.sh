#!/usr/bin/env bash
# Builds REGISTRY/layerwise-operator and REGISTRY/layerwise-trainer, tagged with the project's version.
#   images/build.sh [--cpu] [--push] [--only operator|trainer] [REGISTRY] [-- FLAGS FOR THE BUILDER]
# --cpu leaves CUDA out. REGISTRY defaults to localhost, as in the chart. BUILDER is docker, podman or buildah.
set -euo pipefail
cd "$(dirname "$0")/.."

registry=localhost push=false parts=(operator trainer) flags=()
while (($#)); do
  case $1 in
    --cpu) flags+=(--build-arg TENSORFLOW=tensorflow) ;;
    --push) push=true ;;
    --only) parts=("$2"); shift ;;
    --) flags+=("${@:2}"); break ;;
    -*) sed -n '2,4s/^# //p' images/build.sh >&2; exit 2 ;;
    *) registry=${1%/} ;;
  esac
  shift
done

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
for part in "${parts[@]}"; do
  image=$registry/layerwise-$part:$version
  "${BUILDER:-docker}" build -f "images/$part.Dockerfile" -t "$image" ${flags[@]+"${flags[@]}"} .
  if $push; then "${BUILDER:-docker}" push "$image"; fi
done
