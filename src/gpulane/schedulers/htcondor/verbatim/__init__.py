"""A submit file that goes to condor_submit itself, from the user's folder and with no launcher.

HTCondor then does all that the file says, and gpulane only follows the jobs through a label and an
event log of its own.
"""
