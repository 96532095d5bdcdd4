apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# The namespace and the CRDs are in prerequisites.yaml, so that `kubectl delete -k` leaves them, and with
# them every resource, Secret and record of a token.
resources:
  - install.yaml
images:
  # Set newName to the repository that you pushed the image to.
  - name: regcred
    newName: regcred
