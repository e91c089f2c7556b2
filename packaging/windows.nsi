; A per-user wrapper: it unpacks the payload, runs set-up, then adds the Start menu entries.
; Unattended: installer.exe /S /TORCH=cpu /D=C:\the folder
Target amd64-unicode
Name "Whetstone"
OutFile "${OUT}"
RequestExecutionLevel user
ManifestDPIAware true
BrandingText "Whetstone ${VERSION}"

!include FileFunc.nsh
!include LogicLib.nsh
!include MUI2.nsh

!define KEY "Software\Microsoft\Windows\CurrentVersion\Uninstall\Whetstone"
!define KEPT "$INSTDIR\releases\${RELEASE}"
; pythonw.exe has no console window.
!define PYTHON "${KEPT}\runtime\pythonw.exe"
!define SETUP '-E -s "${KEPT}\start.py" --dir "$INSTDIR"'

InstallDir "$LOCALAPPDATA\Programs\Whetstone"
InstallDirRegKey HKCU "${KEY}" "InstallLocation"

!define MUI_ICON "${PAYLOAD}/icon.ico"
!define MUI_UNICON "${PAYLOAD}/icon.ico"
!define MUI_FINISHPAGE_RUN
!define MUI_FINISHPAGE_RUN_FUNCTION Launch
!define MUI_UNCONFIRMPAGE_TEXT_TOP "Whetstone will be removed. Your runs, models and settings are kept."
!define MUI_DIRECTORYPAGE_TEXT_TOP "Choose an empty or new folder, or the one that holds an earlier \
  Whetstone. Set-up will then find your hardware and say how much it has to download."
SpaceTexts none
!insertmacro MUI_PAGE_DIRECTORY
!insertmacro MUI_PAGE_INSTFILES
!insertmacro MUI_PAGE_FINISH
!insertmacro MUI_UNPAGE_CONFIRM
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE "English"

Function Launch
  Exec '"${PYTHON}" ${SETUP} --launch'
FunctionEnd

Section
  InitPluginsDir
  SetOutPath "$PLUGINSDIR\payload"
  File /r "${PAYLOAD}/*"
  SetOutPath "$PROFILE"

  StrCpy $1 "--embedded"
  ${If} ${Silent}
    StrCpy $1 "--unattended"
  ${EndIf}
  ${GetParameters} $0
  ClearErrors
  ${GetOptions} $0 "/TORCH=" $2
  ${IfNot} ${Errors}
    StrCpy $1 "$1 --torch $2"
  ${EndIf}

  DetailPrint "Set-up goes on in its own window."
  StrCpy $0 2
  ExecWait '"$PLUGINSDIR\payload\runtime\pythonw.exe" -E -s "$PLUGINSDIR\payload\start.py" \
    --dir "$INSTDIR" $1' $0
  ${If} $0 != 0
    SetErrorLevel $0
    Abort "Set-up did not finish. Run this installer again to go on from where it stopped."
  ${EndIf}

  CreateShortcut "$SMPROGRAMS\Whetstone.lnk" "${PYTHON}" '${SETUP} --launch' "${KEPT}\icon.ico"
  CreateShortcut "$SMPROGRAMS\Whetstone Setup.lnk" "${PYTHON}" '${SETUP}' "${KEPT}\icon.ico"
  WriteUninstaller "$INSTDIR\Uninstall.exe"
  WriteRegStr HKCU "${KEY}" "DisplayName" "Whetstone"
  WriteRegStr HKCU "${KEY}" "DisplayVersion" "${VERSION}"
  WriteRegStr HKCU "${KEY}" "DisplayIcon" "${KEPT}\icon.ico"
  WriteRegStr HKCU "${KEY}" "InstallLocation" "$INSTDIR"
  WriteRegStr HKCU "${KEY}" "UninstallString" '"$INSTDIR\Uninstall.exe"'
  WriteRegStr HKCU "${KEY}" "QuietUninstallString" '"$INSTDIR\Uninstall.exe" /S'
  WriteRegDWORD HKCU "${KEY}" "NoModify" 1
  WriteRegDWORD HKCU "${KEY}" "NoRepair" 1
SectionEnd

Section Uninstall
  SetOutPath "$PROFILE"
  ${If} ${FileExists} "${PYTHON}"
    ExecWait '"${PYTHON}" ${SETUP} --uninstall --unattended' $0
    ${If} $0 != 0
      SetErrorLevel $0
      Abort "Whetstone or its set-up is running. Close it, then uninstall."
    ${EndIf}
    RMDir /r "$INSTDIR\releases" ; Python could not delete itself.
  ${EndIf}
  Delete "$SMPROGRAMS\Whetstone.lnk"
  Delete "$SMPROGRAMS\Whetstone Setup.lnk"
  DeleteRegKey HKCU "${KEY}"
  Delete "$INSTDIR\Uninstall.exe"
  Delete "$INSTDIR\.whetstone"
  RMDir "$INSTDIR"
SectionEnd
