"""A Griffe extension: parameters that share a description keep their own types and defaults."""

import griffe


class SignatureAnnotations(griffe.Extension):
    def on_object(self, *, obj, **_):
        if not (obj.docstring and (obj.is_function or obj.is_class)):
            return
        for section in obj.docstring.parsed:
            if section.kind is griffe.DocstringSectionKind.parameters:
                for entry in section.value:
                    if entry.name in obj.parameters:
                        parameter = obj.parameters[entry.name]
                        entry.annotation, entry.value = parameter.annotation, parameter.default
