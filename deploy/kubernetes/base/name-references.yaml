# The name of the settings' ConfigMap ends in a hash of its contents. This carries that name into the RayCluster, whose
# pods are then recreated when the settings change: gateways refuse to join actors that run under other settings.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: RayCluster
        path: spec/headGroupSpec/template/metadata/annotations/tandem-settings
