apiVersion: v2
name: shop
description: Holds a RegistryCredential, and Deployments that name no pull Secret.
version: 1.0.0
