# A tag vX.Y.Z publishes the image and the chart to this repository's package registry, and
# makes a release with the CLI archives, the chart and the manifests for kubectl.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  names:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          if ! grep -qxF "version = \"$version\"" Cargo.toml; then
            echo "::error::The tag says $version, but Cargo.toml does not."
            exit 1
          fi
          echo "version=$version" >> "$GITHUB_OUTPUT"
          echo "image=ghcr.io/${GITHUB_REPOSITORY,,}" >> "$GITHUB_OUTPUT"

  image:
    needs: [test, names]
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      VERSION: ${{ needs.names.outputs.version }}
      TAG: ${{ needs.names.outputs.image }}:${{ needs.names.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build
        run: |
          docker build --tag "$TAG" --build-arg VERSION --build-arg "REVISION=$GITHUB_SHA" \
            --build-arg "SOURCE=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm --read-only "$TAG" --version | grep -F "$VERSION"
      - name: Push
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker push "$TAG"

  cli:
    needs: [test, names]
    strategy:
      matrix:
        # musl, because a static glibc cannot safely load a desktop's name-service plug-ins.
        include:
          - {target: x86_64-unknown-linux-musl, runner: ubuntu-24.04}
          - {target: aarch64-unknown-linux-musl, runner: ubuntu-24.04-arm}
          - {target: x86_64-apple-darwin, runner: macos-15}
          - {target: aarch64-apple-darwin, runner: macos-15}
    runs-on: ${{ matrix.runner }}
    env:
      VERSION: ${{ needs.names.outputs.version }}
      TRIPLE: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update && sudo apt-get install --yes musl-tools
          echo TARGET_CC=musl-gcc >> "$GITHUB_ENV"
      - name: Build
        run: |
          rustup default 1.95 && rustup target add "$TRIPLE"
          cargo build --release --locked --package regcred --bin regcred --target "$TRIPLE"
          mkdir archive
          cp "target/$TRIPLE/release/regcred" LICENSE README.md archive
          ln -s regcred archive/kubectl-regcred
          tar -czf "regcred-$VERSION-$TRIPLE.tar.gz" -C archive regcred kubectl-regcred LICENSE README.md
      - uses: actions/upload-artifact@v4
        with:
          name: cli-${{ matrix.target }}
          path: regcred-*.tar.gz
          if-no-files-found: error

  publish:
    needs: [names, image, cli]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      VERSION: ${{ needs.names.outputs.version }}
      IMAGE: ${{ needs.names.outputs.image }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          pattern: cli-*
          path: dist
          merge-multiple: true
      - name: Join both architectures under one tag
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION-amd64" "$IMAGE:$VERSION-arm64"
      - name: Package the chart and the manifests for that image
        run: |
          sed -i "s|^  repository: \"\"|  repository: $IMAGE|" config/chart/values.yaml
          helm package config/chart --destination dist
          sed -i "s|newName: regcred|newName: $IMAGE|" config/kustomization.yaml
          kubectl kustomize config > dist/install.yaml
          cp config/prerequisites.yaml config/admission-policies.yaml dist
      - name: Push the chart
        run: |
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
          helm push "dist/regcred-$VERSION.tgz" "oci://${IMAGE%/*}/charts"
      - name: Make the release
        run: |
          (cd dist && sha256sum -- *) > SHA256SUMS
          flags=(--verify-tag --generate-notes)
          if [[ $VERSION == *-* ]]; then flags+=(--prerelease); fi
          gh release create "$GITHUB_REF_NAME" "${flags[@]}" dist/* SHA256SUMS
