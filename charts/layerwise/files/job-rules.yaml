# What the operator may do in each namespace that it serves.
- {apiGroups: [layerwise.dev], resources: [trainingjobs], verbs: [get, list, watch, delete]}
- {apiGroups: [layerwise.dev], resources: [trainingjobs/status, trainingjobs/finalizers], verbs: [update]}
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
- {apiGroups: [""], resources: [configmaps], verbs: [get, create, update, delete]}
- {apiGroups: [""], resources: [services], verbs: [get, create, delete]}
- {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, create, delete]}
- {apiGroups: [""], resources: [events], verbs: [create, list]}
