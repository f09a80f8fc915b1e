"""The journal of accepted events. No other package has SQL that names its tables.

An entry is *marked* if its column `refolds` is set: a projector that reaches it refolds the entry's key. An event is
*recent* while it is in the table `journal`, and *archived* once it is in a segment.
"""
