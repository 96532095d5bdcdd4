# Pulls from Amazon ECR with no stored key: an IAM role trusts the ServiceAccount.
# Its subject is system:serviceaccount:regcred-system:ecr-puller. docs/reference/registries.md has what to set up in AWS.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ecr-puller
  namespace: regcred-system
  annotations:
    regcred.dev/identity: "true"
---
apiVersion: regcred.dev/v1
kind: RegistryCredential
metadata:
  name: ecr
  namespace: regcred-system
spec:
  source:
    ecr:
      registry: 123456789012.dkr.ecr.eu-west-1.amazonaws.com
      serviceAccountName: ecr-puller
      roleArn: arn:aws:iam::123456789012:role/pull
  target:
    namespaces:
      names: [shop, review-*]
