# Publishes both images and the chart for a tag such as v0.1.0. The repository needs the variable REGISTRY
# (host and path) and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: publish
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  publish:
    runs-on: ubuntu-latest
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Check that the tag is the project's version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - name: Log in
        env:
          LOGIN: ${{ secrets.REGISTRY_USER }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
      - name: Build and push the images
        run: images/build.sh --push "$REGISTRY"
      - name: Push the chart, with this registry as its default
        run: |
          sed -i "s|^registry: .*|registry: $REGISTRY|" charts/layerwise/values.yaml
          helm package charts/layerwise
          helm push layerwise-*.tgz "oci://$REGISTRY/charts"
